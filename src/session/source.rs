//! Reads a stored stream, as often as its source allows.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use super::guests::{GuestPath, Guests};
use crate::pipeline::Records;
use crate::privilege;
use crate::privilege::User;
use crate::recording::raw::{self, Supplied};
use crate::recording::{InputFile, Places, Progress, Reader, open_input};
use crate::stream::{Cause, Gap, Record, Setup, TraceMode};
use crate::units::Tsc;

/// Begins a pass. Trace that lies outside the time, if one is given, may be left out.
type Reread = Box<dyn Fn(Option<Range<Tsc>>) -> Result<Records<'static>> + Send + Sync>;

enum Passes {
    /// `None` once it has begun.
    One(Mutex<Option<Records<'static>>>),
    Many(Reread),
}

pub struct StreamSource {
    passes: Passes,
    /// It stays open, so that each pass reads the same.
    pub file: Option<Arc<File>>,
    pub progress: Option<Arc<Progress>>,
}

impl StreamSource {
    pub fn open(path: &Path, mut places: Places, guests: &[GuestPath]) -> Result<(Setup, StreamSource)> {
        places.caches.extend(User::cache());
        places.debuginfod_caches = User::debuginfod_caches();
        let reader = Reader::open(path, places.clone())?;
        ensure!(
            reader.setup.mode != TraceMode::GuestSideband,
            "{0} is a guest's side-band, and holds no trace; name the host's recording with -i, and give --guest {0}",
            path.display()
        );
        let (setup, guests) = Guests::find(path, &reader, guests)?;
        let (file, progress) = (reader.file(), Arc::clone(&reader.progress));
        let passes = match file.clone() {
            None => Passes::One(Mutex::new(Some(guests.join(reader, &places)?))),
            Some(file) => {
                let (path, progress, unused) = (path.to_owned(), Arc::clone(&progress), Mutex::new(Some(reader)));
                Passes::Many(Box::new(move |time| {
                    let unused = unused.lock().expect("nothing panics while it holds the lock").take();
                    let mut reader =
                        unused.map_or_else(|| Reader::of_file(&path, Arc::clone(&file), places.clone()), Ok)?;
                    reader.progress = Arc::clone(&progress);
                    time.into_iter().for_each(|time| reader.seek(time));
                    guests.join(reader, &places)
                }))
            }
        };
        Ok((setup, StreamSource { passes, file, progress: Some(progress) }))
    }

    pub fn open_raw(path: &Path, code: &[Supplied]) -> Result<StreamSource> {
        ensure!(
            path == "-" || privilege::metadata(path).is_ok_and(|found| !found.is_dir()),
            "{} is not a file; name a raw trace with --raw",
            path.display()
        );
        let (path, input) = (path.to_owned(), InputFile::new(open_input(path, path)?.into()));
        let (file, mappings) = (input.regular(), raw::mappings(code)?);
        let read =
            move |input| Ok(Box::new(mappings.clone().into_iter().chain(raw::read(&path, input)?)) as Records<'_>);
        // This also finds out whether it is a trace at all.
        let first = read(input)?;
        let passes = match file.clone() {
            None => Passes::One(Mutex::new(Some(first))),
            Some(file) => Passes::Many(Box::new(move |_| read(InputFile::new(Arc::clone(&file))))),
        };
        Ok(StreamSource { passes, file, progress: None })
    }

    /// Each call of `records` gives the same.
    pub fn of<I>(records: impl Fn() -> I + Send + Sync + 'static) -> StreamSource
    where
        I: Iterator<Item = Record> + Send + 'static,
    {
        StreamSource { passes: Passes::Many(Box::new(move |_| Ok(Box::new(records())))), file: None, progress: None }
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self.passes, Passes::One(_))
    }

    /// Trace that lies outside `time` may be left out. A pass that cannot begin is one gap.
    pub fn records(&self, time: Option<Range<Tsc>>) -> Records<'static> {
        let records = match &self.passes {
            Passes::Many(read) => read(time),
            Passes::One(records) => {
                let records = records.lock().expect("nothing panics while it holds the lock").take();
                records.ok_or_else(|| anyhow::anyhow!("a pipe can be read only once"))
            }
        };
        records.unwrap_or_else(|error| {
            let gap = Gap::new(Cause::Corrupt, format!("{error:#}"), "leave the recording alone while it is open");
            Box::new(std::iter::once(Record::Gap(gap)))
        })
    }
}
