//! The host's end. The stream is untrusted.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

use super::{Frame, MAGIC};
use crate::pt::clock::Conversion;
use crate::pt::config::Config;
use crate::recording::destination::create_file;
use crate::recording::finder::{Finder, Places};
use crate::recording::format::{CODE_DIR, KERNEL_DIR};
use crate::recording::header::FileHeader;
use crate::recording::ptscope_record::PtscopeRecord;
use crate::recording::{kcore, runtime_code};
use crate::stream::bytes::Fields;
use crate::stream::{BuildId, Code, Record, Setup, SidebandKind, Switches, TraceMode, Whose, footprint, wire};

/// What a guest can make the host keep: in memory for one frame or round, and on disk in all.
const MAX_ROUND: usize = 256 << 20;
const MAX_CODE: u64 = 8 << 30;
/// What a file counts for at least, so that their number is bounded too.
const MIN_FILE_SIZE: u64 = 64 << 10;
const DAMAGED: &str = "it is damaged";

pub struct StreamReader<R> {
    pub setup: Setup,
    input: BufReader<R>,
    /// It gets the guest's files.
    directory: PathBuf,
    file: Option<File>,
    code_size: u64,
    finder: Finder,
    runtime_code: FxHashMap<BuildId, Code>,
}

impl<R: Read> StreamReader<R> {
    /// Waits for the start of the stream. `directory` must be empty, and last for as long as any record is used.
    pub fn new(input: R, directory: &Path) -> Result<StreamReader<R>> {
        let mut input = BufReader::with_capacity(1 << 16, input);
        let mut magic = [0; MAGIC.len()];
        ensure!(input.read_exact(&mut magic).is_ok() && magic == MAGIC, "it does not begin as a guest's stream does");
        let Some((Frame::Clock, bytes)) = next_frame(&mut input)? else { bail!(DAMAGED) };
        let mut fields = Fields(&bytes);
        let [shift, mult, zero] = [(); 3].map(|()| fields.u64().unwrap_or_default());
        let setup = Setup {
            conversion: Some(Conversion::new(shift, mult, zero).context(DAMAGED)?),
            mode: TraceMode::GuestSideband,
            switches: Switches::CpuWide,
            traces_kernel: true,
            marks_preemptions: true,
            ..Setup::new(Config::minimal(), "all CPUs".into())
        };
        let finder =
            Finder::new(Places { caches: vec![directory.join(CODE_DIR)], is_of_guest: true, ..Places::default() });
        let (directory, runtime_code) = (directory.to_owned(), FxHashMap::default());
        Ok(StreamReader { setup, input, directory, file: None, code_size: 0, finder, runtime_code })
    }

    /// The records of the next round, with its end. `None` at the end of the stream.
    pub fn round(&mut self) -> Result<Option<Vec<Record>>> {
        let (mut records, mut size) = (Vec::new(), 0);
        while let Some((frame, bytes)) = next_frame(&mut self.input)? {
            let new = self.records(frame, &bytes)?;
            size += footprint(&new);
            ensure!(size <= MAX_ROUND, "one round of its records takes over {} MB", MAX_ROUND >> 20);
            records.extend(new);
            if frame == Frame::Round {
                return Ok(Some(records));
            }
        }
        Ok(Some(records).filter(|records| !records.is_empty()))
    }

    fn records(&mut self, frame: Frame, bytes: &[u8]) -> Result<Vec<Record>> {
        const CANNOT_KEEP: &str = "its code cannot be kept in TMPDIR";
        Ok(match frame {
            Frame::Clock => bail!("it has begun anew"),
            Frame::File => {
                let path = Path::new(OsStr::from_bytes(bytes));
                ensure!(path.components().all(|part| matches!(part, Component::Normal(_))), DAMAGED);
                self.count_code(MIN_FILE_SIZE)?;
                self.file = Some(create_file(File::open(&self.directory)?, path).context(CANNOT_KEEP)?);
                Vec::new()
            }
            Frame::Data => {
                self.count_code(bytes.len() as u64)?;
                self.file.as_ref().context(DAMAGED)?.write_all(bytes).context(CANNOT_KEEP)?;
                Vec::new()
            }
            Frame::Kernel => {
                let path = self.directory.join(KERNEL_DIR);
                let copy = kcore::read(&path).ok().context("its copy of the kernel is damaged")?;
                std::fs::remove_dir_all(path)?;
                vec![Record::Kernel(Whose::Host, copy.into())]
            }
            Frame::RuntimeCode => {
                self.count_code(bytes.len() as u64)?;
                let entries = runtime_code::decode(bytes, &mut self.runtime_code).context(DAMAGED)?;
                entries.into_iter().map(Record::RuntimeCode).collect()
            }
            Frame::Sideband => {
                // A file is complete once a record names it.
                self.file = None;
                let mut sidebands = Vec::from_iter(wire::decode_ring(bytes));
                sidebands.retain(|each| !matches!(&each.kind, SidebandKind::Map(map) if map.start.is_kernel()));
                for sideband in &mut sidebands {
                    if let SidebandKind::Map(map) = &mut sideband.kind {
                        self.finder.resolve(map, &FileHeader::default());
                    }
                }
                sidebands.into_iter().map(Record::Sideband).collect()
            }
            Frame::Own => {
                let own = bytes.get(wire::Header::SIZE..).and_then(|body| PtscopeRecord::decode(body).ok());
                Vec::from_iter(own.context(DAMAGED)?.into_record())
            }
            Frame::Round => vec![Record::Round],
        })
    }

    fn count_code(&mut self, size: u64) -> Result<()> {
        self.code_size += size;
        ensure!(self.code_size <= MAX_CODE, "it has over {} GB of code", MAX_CODE >> 30);
        Ok(())
    }
}

/// `None` at the end of the stream.
fn next_frame(input: &mut impl BufRead) -> Result<Option<(Frame, Vec<u8>)>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut read = |bytes: &mut [u8]| match input.read_exact(bytes) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!("it is cut short"),
        outcome => Ok(outcome?),
    };
    let mut head = [0; 5];
    read(&mut head)?;
    let [kind, length @ ..] = head;
    let length = u32::from_le_bytes(length) as usize;
    let frame = Frame::of(kind).filter(|_| length <= MAX_ROUND).context(DAMAGED)?;
    let mut bytes = vec![0; length];
    read(&mut bytes)?;
    Ok(Some((frame, bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The error at which a stream ends that has a clock and then `frames`.
    fn error_of(frames: &[&[u8]]) -> String {
        let clock = [&[0, 24, 0, 0, 0][..], [0u64, 1, 0].map(u64::to_le_bytes).as_flattened()].concat();
        let (bytes, directory) = ([MAGIC, &clock, &frames.concat()].concat(), tempfile::tempdir().unwrap());
        StreamReader::new(&bytes[..], directory.path()).unwrap().round().unwrap_err().to_string()
    }

    #[test]
    fn a_guest_names_no_file_outside_its_directory_and_no_frame_of_any_size() {
        assert_eq!(error_of(&[b"\x01\x04\0\0\0../x"]), DAMAGED);
        assert_eq!(error_of(&[b"\x01\x02\0\0\0/x"]), DAMAGED);
        assert_eq!(error_of(&[b"\x02\xff\xff\xff\xff"]), DAMAGED);
        assert_eq!(error_of(&[b"\x01\x01\0\0\0x", b"\x02\x09\0\0\0abc"]), "it is cut short");
    }
}
