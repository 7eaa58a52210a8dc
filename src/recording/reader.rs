//! Reads a recording, or any perf.data file with Intel PT, as a stream.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};

use super::container::{Container, Damage};
use super::file_records::FileRecords;
use super::finder::{Finder, Places};
use super::format::*;
use super::kcore;
use super::runtime_code::RuntimeCodeFile;
use super::seek::Seeker;
use super::snapshots::SnapshotJoiner;
use crate::code::NamedFile;
use crate::code::jit::{JitTime, Jitdump};
use crate::stream::{
    Cause, Chunk, Coverage, FileRecord, Gap, Joint, Map, Record, Setup, Sideband, SidebandKind, Warning, Whose,
};
use crate::units::{Nanos, Pid, Tsc};

/// How far a file has been read, and its size if that is known.
#[derive(Debug, Default)]
pub struct Progress {
    pub done: AtomicU64,
    pub total: Option<u64>,
}

/// The records of a file. Damage ends them with a gap, so everything before it can be used.
pub struct Reader {
    pub setup: Setup,
    pub progress: Arc<Progress>,
    file_records: FileRecords,
    /// Those that were read to find the setup.
    early: VecDeque<FileRecord>,
    /// `None` for a pipe.
    directory: Option<PathBuf>,
    written: SystemTime,
    finder: Finder,
    snapshots: SnapshotJoiner,
    seeker: Option<Seeker>,
    runtime_code: RuntimeCodeFile,
    /// `None` once the kernel's code has been looked for.
    kernel_maps: Option<Vec<Map>>,
    coverage: Coverage,
    ready: VecDeque<Record>,
    is_done: bool,
}

impl Reader {
    /// Code is looked for in the recording, then in the given places, then where it was mapped from.
    pub fn open(path: &Path, mut places: Places) -> Result<Reader> {
        let name = if path == "-" { "the standard input".into() } else { path.display().to_string() };
        let file_path = if path.is_dir() { path.join(DATA_FILE) } else { path.to_owned() };
        let file = open_input(path, &file_path)?;
        let written = file.metadata().and_then(|metadata| metadata.modified()).unwrap_or_else(|_| SystemTime::now());
        let mut file_records = FileRecords::new(Container::open(file).map_err(|error| anyhow!("{name} {error}"))?);
        let mut early = VecDeque::new();
        let setup = loop {
            if let Some(setup) = file_records.setup() {
                break setup;
            }
            // It comes before the first round ends, if at all.
            match file_records.next().map_err(|error| anyhow!("cannot decode {name}: {error}"))? {
                Some((file_record, _))
                    if !matches!(file_record.record, Some(Record::Round | Record::Trace(_)))
                        && early.len() < 1 << 20 =>
                {
                    early.push_back(file_record)
                }
                _ => bail!(
                    "{name} holds no Intel PT trace, only the events {}; make one with `ptscope record` or `perf record -e intel_pt//u`",
                    file_records.container.header.describe()
                ),
            }
        };
        let directory = file_path.parent().filter(|_| file_path.ends_with(DATA_FILE)).map(Path::to_owned);
        places.caches.splice(..0, directory.iter().map(|directory| directory.join(CODE_DIR)));

        let mut runtime_code = directory.as_deref().map(RuntimeCodeFile::read).unwrap_or_default();
        let total = file_records.container.is_seekable().then_some(file_records.container.header.data.end);
        Ok(Reader {
            coverage: Coverage::new(setup.clone()),
            setup,
            progress: Arc::new(Progress { done: AtomicU64::new(0), total }),
            file_records,
            early,
            ready: runtime_code.damage.take().map(Record::Gap).into_iter().collect(),
            runtime_code,
            directory,
            written,
            finder: Finder::new(places),
            snapshots: SnapshotJoiner::default(),
            seeker: None,
            kernel_maps: Some(Vec::new()),
            is_done: false,
        })
    }

    /// Trace that lies outside `window` may be left out.
    pub fn seek(&mut self, window: Range<Tsc>) {
        self.seeker =
            (self.file_records.container.is_seekable() && !self.setup.is_snapshot).then(|| Seeker::new(window));
    }

    /// The records as the file has them.
    pub fn file_records(mut self) -> impl Iterator<Item = FileRecord> {
        std::iter::from_fn(move || {
            let (offset, is_done) = (self.file_records.container.offset, self.is_done);
            let mut next = || -> Result<Option<FileRecord>, Damage> {
                let Some((mut file_record, payload)) = self.next_file_record()? else { return Ok(None) };
                if let Some(Record::Trace(chunk)) = file_record.record.as_mut().filter(|_| payload != 0) {
                    chunk.bytes = self.file_records.container.payload(payload)?;
                }
                Ok(Some(file_record))
            };
            (!is_done).then(&mut next)?.unwrap_or_else(|damage| {
                self.is_done = true;
                Some(FileRecord { offset, name: "DAMAGE", size: 0, record: Some(Record::Gap(self.gap(&damage))) })
            })
        })
    }

    fn next_file_record(&mut self) -> Result<Option<(FileRecord, u64)>, Damage> {
        self.progress.done.store(self.file_records.container.position, Ordering::Relaxed);
        self.early.pop_front().map_or_else(|| self.file_records.next(), |file_record| Ok(Some((file_record, 0))))
    }

    fn gap(&self, damage: &Damage) -> Gap {
        let remedy = "end a recording with Ctrl-C or SIGTERM, and keep room on its disk; what came before is intact";
        Gap::new(Cause::Corrupt, damage.to_string(), remedy)
            .during(Some(self.coverage.newest()).filter(|&time| time != Nanos(0)), None)
    }

    /// False at the end of the file.
    fn read_record(&mut self) -> Result<bool, Damage> {
        let Some((file_record, payload)) = self.next_file_record()? else { return Ok(false) };
        match file_record.record {
            None => {}
            Some(Record::Sideband(Sideband { kind: SidebandKind::Map(map), .. })) if map.start.is_kernel() => {
                self.kernel_maps.iter_mut().for_each(|maps| maps.push(Map::clone(&map)));
            }
            Some(Record::Sideband(sideband)) => self.add_sideband(sideband),
            Some(Record::Trace(chunk)) => self.add_chunk(chunk, payload)?,
            Some(Record::Round) => {
                self.take_stock(self.coverage.newest());
                self.ready.push_back(Record::Round);
            }
            Some(record) => self.ready.push_back(record),
        }
        Ok(true)
    }

    fn add_sideband(&mut self, mut sideband: Sideband) {
        match &mut sideband.kind {
            SidebandKind::Map(map) if map.is_jitdump() => self.read_jitdump(map, sideband.time),
            SidebandKind::Map(map) => self.finder.resolve(map, &self.file_records.container.header),
            SidebandKind::Poke { .. } => self.load_kernels(),
            _ => {}
        }
        self.coverage.observe(&sideband);
        // The offsets of a ring that overwrites itself say nothing about what was saved.
        if !(self.setup.is_snapshot && matches!(sideband.kind, SidebandKind::Aux(_))) {
            self.ready.push_back(Record::Sideband(sideband));
        }
    }

    /// One of our recordings has the code itself.
    fn read_jitdump(&mut self, map: &Map, announced: Nanos) {
        let Some(NamedFile { file, .. }) =
            self.finder.at_path(map).flatten().next().filter(|_| !self.file_records.is_ours())
        else {
            return;
        };
        let nanos = |time: JitTime| match time {
            JitTime::Counter(tsc) => {
                self.setup.conversion.and_then(|clock| clock.nanos(tsc)).unwrap_or_default().max(announced)
            }
            JitTime::Monotonic(_) => announced,
        };
        self.runtime_code.entries.extend(Jitdump::new(file, map.thread.pid).read(nanos));
        self.runtime_code.entries.make_contiguous().sort_by_key(|runtime_code| runtime_code.since);
    }

    fn add_chunk(&mut self, mut chunk: Chunk, size: u64) -> Result<(), Damage> {
        self.load_kernels();
        let (container, is_sample) = (&mut self.file_records.container, chunk.joint == Joint::AfterUnsaved);
        let end = container.position.saturating_add(size);
        if let Some(seeker) = &mut self.seeker {
            self.ready.extend(seeker.take(chunk, size, container)?.into_iter().map(Record::Trace));
        } else {
            chunk.bytes = if is_sample { chunk.bytes } else { container.payload(size)? };
            let chunk = if self.setup.is_snapshot { self.snapshots.join(chunk, !is_sample) } else { Some(chunk) };
            self.ready.extend(chunk.map(Record::Trace));
        }
        if container.position == end { Ok(()) } else { Err(Damage::CutShort) }
    }

    /// Comes once the maps of the kernel have, and before its code is needed.
    fn load_kernels(&mut self) {
        let Some(maps) = self.kernel_maps.take().filter(|_| self.setup.traces_kernel) else { return };
        let guests =
            self.directory.iter().flat_map(|directory| directory.join(GUESTS_DIR).read_dir()).flatten().flatten();
        let whose = |name: &str| Whose::Guest(name.parse().ok().map(Pid));
        let mut stored: Vec<(Whose, PathBuf)> =
            guests.map(|entry| (whose(&entry.file_name().to_string_lossy()), entry.path())).collect();
        match self.directory.as_ref().map(|directory| directory.join(KERNEL_DIR)).filter(|path| path.is_dir()) {
            Some(path) => stored.push((Whose::Host, path)),
            None => {
                let build_id = self.file_records.container.header.build_ids.get(Path::new(Map::KERNEL)).copied();
                let (copy, remark) = kcore::choose(&self.finder.places.caches, build_id, &maps, self.written);
                self.ready.extend(
                    copy.map(|copy| Record::Kernel(Whose::Host, copy.into()))
                        .into_iter()
                        .chain(remark.map(Record::Warning)),
                );
            }
        }
        for (whose, path) in stored {
            self.ready.push_back(kcore::read(&path).map_or_else(
                |error| Record::Warning(Warning::verbatim(&error.to_string())),
                |copy| Record::Kernel(whose, copy.into()),
            ));
        }
    }

    /// Adds what follows from the side-band so far, and the late code up to `time`.
    fn take_stock(&mut self, time: Nanos) {
        self.load_kernels();
        let time = if self.setup.has_sideband_times { time } else { Nanos::NEVER };
        while let Some(due) = self.runtime_code.entries.pop_front_if(|entry| entry.since <= time) {
            self.ready.push_back(Record::RuntimeCode(due));
        }
        self.ready.extend(self.coverage.advance(self.coverage.newest()));
        self.coverage.finish();
        // Our recorder has stored these, with more evidence than we have.
        self.ready.extend(self.coverage.gaps.drain(..).filter(|_| !self.file_records.is_ours()).map(Record::Gap));
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        while self.ready.is_empty() && !self.is_done {
            self.is_done = self.read_record().map(|more| !more).unwrap_or_else(|damage| {
                self.ready.push_back(Record::Gap(self.gap(&damage)));
                true
            });
            if self.is_done {
                self.take_stock(Nanos::NEVER);
                let shortfall = self.file_records.runtime_code_size.and_then(|size| self.runtime_code.check_size(size));
                self.ready.extend(shortfall.map(Record::Gap));
            }
        }
        self.ready.pop_front()
    }
}

/// `path` is what the user named, which may be `-`.
pub fn open_input(path: &Path, file_path: &Path) -> Result<File> {
    let name = path.display();
    if path == "-" {
        anyhow::ensure!(
            !io::IsTerminal::is_terminal(&io::stdin()),
            "- reads a pipe, as in `perf record -o - ... | ptscope report -i -`"
        );
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    match File::open(file_path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_dir() => {
            bail!("{name} is not a recording, since it has no file called `{DATA_FILE}`; name one with -i PATH")
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("{name} does not exist; make a recording with `ptscope record`, or name one with -i PATH")
        }
        result => {
            result.map_err(|error| anyhow!("cannot open {name}: {error}; a recording is for its owner alone to read"))
        }
    }
}
