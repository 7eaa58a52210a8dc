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
use crate::code::first_available;
use crate::code::jit::{JitTime, Jitdump};
use crate::gaps::{Coverage, Depth, FollowedThreads};
use crate::privilege;
use crate::stream::{
    Cause, Chunk, Cpus, FileRecord, Gap, Joint, Map, Record, Setup, Sideband, SidebandKind, Switches, TraceMode,
    Unavailable, Warning, Whose,
};
use crate::units::{FileOffset, Nanos, Pid, Tsc};

/// A file that has not announced a trace within this many records has none.
const MAX_EARLY_RECORDS: usize = 1 << 20;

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
    /// The records that were read to find the setup, and have yet to be passed on.
    early: VecDeque<FileRecord>,
    /// `None` for a pipe or a lone file.
    pub directory: Option<PathBuf>,
    /// When the file was last modified.
    written: SystemTime,
    finder: Finder,
    snapshots: SnapshotJoiner,
    seeker: Option<Seeker>,
    runtime_code: RuntimeCodeFile,
    /// The mappings of the kernel and its modules so far; `None` once the kernel's code has been looked for.
    kernel_maps: Option<Vec<Map>>,
    coverage: Coverage,
    /// Whether the file holds the target's time and the audit's gaps.
    has_stored_audit: bool,
    ready: VecDeque<Record>,
    is_done: bool,
}

impl Reader {
    /// Code is looked for in the recording, then in the given places, then where it was mapped from.
    pub fn open(path: &Path, places: Places) -> Result<Reader> {
        Reader::of_file(path, open_input(path, &data_file(path))?.into(), places)
    }

    /// Reads `file`, which has been opened for `path`, from its start.
    pub fn of_file(path: &Path, file: Arc<File>, mut places: Places) -> Result<Reader> {
        let name = if path == "-" { "the standard input".into() } else { path.display().to_string() };
        let file_path = data_file(path);
        let written = file.metadata().and_then(|metadata| metadata.modified()).unwrap_or_else(|_| SystemTime::now());
        let mut file_records = FileRecords::new(Container::open(file).map_err(|error| anyhow!("{name} {error}"))?);
        let mut early = VecDeque::new();
        let mut setup = loop {
            if let Some(setup) = file_records.setup() {
                break setup;
            }
            // The setup comes before any trace, and before the first round ends.
            match file_records.next().map_err(|error| anyhow!("cannot decode {name}: {error}"))? {
                Some((file_record, _))
                    if !matches!(file_record.record, Some(Record::Round | Record::Trace(_)))
                        && early.len() < MAX_EARLY_RECORDS =>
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
        if let Some(directory) = &directory {
            places.caches.insert(0, directory.join(CODE_DIR));
        }

        let mut runtime_code = directory.as_deref().map(RuntimeCodeFile::read).unwrap_or_default();
        let total = file_records.container.is_seekable().then_some(file_records.container.header.data.end);
        let has_stored_audit = setup.mode == TraceMode::Audited;
        let mut coverage = Coverage::new(setup.clone());
        if !has_stored_audit && setup.can_be_audited() {
            coverage = audited(coverage, &setup, &file_records);
            setup.mode = TraceMode::Audited;
        }
        Ok(Reader {
            coverage,
            has_stored_audit,
            setup,
            progress: Arc::new(Progress { done: AtomicU64::new(0), total }),
            file_records,
            early,
            ready: VecDeque::from_iter(runtime_code.damage.take().map(Record::Gap)),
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

    /// `None` if it cannot be read again.
    pub fn file(&self) -> Option<Arc<File>> {
        self.file_records.container.file()
    }

    /// Trace that lies outside `window` may be left out.
    pub fn seek(&mut self, window: Range<Tsc>) {
        self.seeker = (self.file_records.container.is_seekable() && self.setup.mode != TraceMode::Snapshots)
            .then(|| Seeker::new(window));
    }

    /// The records as the file has them. Damage ends them with a record that holds a gap.
    pub fn file_records(mut self) -> impl Iterator<Item = FileRecord> {
        std::iter::from_fn(move || {
            if self.is_done {
                return None;
            }
            let offset = self.file_records.container.offset;
            self.next_with_trace().unwrap_or_else(|damage| {
                self.is_done = true;
                Some(FileRecord { offset, name: "DAMAGE", size: 0, record: Some(Record::Gap(self.gap(&damage))) })
            })
        })
    }

    /// The same, quickly: chunks have no bytes, and mappings no code. Damage ends them without a gap, unless
    /// it is in `late-code`.
    pub fn records_without_trace(mut self) -> impl Iterator<Item = Record> {
        let next = move || {
            let (file_record, payload) = self.next_file_record().ok()??;
            self.file_records.container.skip(payload).ok()?;
            let shortfall = self.file_records.runtime_code_size.and_then(|size| self.runtime_code.check_size(size));
            Some(file_record.record.or(shortfall.map(Record::Gap)))
        };
        std::iter::from_fn(next).flatten()
    }

    /// Says what is wrong if the recording lacks a whole copy of its kernel, or its `late-code` is damaged.
    pub fn check_code(&self) -> Result<(), String> {
        if let Some(Record::Gap(damage)) = self.ready.front() {
            return Err(damage.detail.clone());
        }
        let kernel = self.directory.clone().unwrap_or_default().join(KERNEL_DIR);
        kcore::read(&kernel).map(drop).map_err(|_| format!("`{KERNEL_DIR}` is not a whole copy of the kernel"))
    }

    /// The next record, with the trace that follows it read into its chunk.
    fn next_with_trace(&mut self) -> Result<Option<FileRecord>, Damage> {
        let Some((mut file_record, payload)) = self.next_file_record()? else { return Ok(None) };
        if let Some(Record::Trace(chunk)) = &mut file_record.record
            && payload != 0
        {
            chunk.bytes = self.file_records.container.payload(payload)?.into();
        }
        Ok(Some(file_record))
    }

    /// The next record, and how many bytes of trace follow it in the file.
    fn next_file_record(&mut self) -> Result<Option<(FileRecord, u64)>, Damage> {
        self.progress.done.store(self.file_records.container.position, Ordering::Relaxed);
        match self.early.pop_front() {
            Some(file_record) => Ok(Some((file_record, 0))),
            None => self.file_records.next(),
        }
    }

    fn gap(&self, damage: &Damage) -> Gap {
        let remedy = "end a recording with Ctrl-C or SIGTERM, and keep room on its disk; what came before is intact";
        Gap::new(Cause::Corrupt, damage.to_string(), remedy)
            .during(Some(self.coverage.newest()).filter(|&time| time != Nanos(0)), None)
    }

    /// Reads one record of the file, and adds what comes of it to `ready`. False at the end of the file.
    fn read_record(&mut self) -> Result<bool, Damage> {
        let Some((file_record, payload)) = self.next_file_record()? else { return Ok(false) };
        match file_record.record {
            None => {}
            Some(Record::Sideband(Sideband { kind: SidebandKind::Map(map), .. })) if map.start.is_kernel() => {
                if let Some(maps) = &mut self.kernel_maps {
                    maps.push(Map::clone(&map));
                }
            }
            Some(Record::Sideband(sideband)) => self.add_sideband(sideband),
            Some(Record::Trace(chunk)) => self.add_chunk(chunk, payload)?,
            Some(Record::Round) => {
                self.end_round(self.coverage.newest());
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
        if !(self.setup.mode == TraceMode::Snapshots && matches!(sideband.kind, SidebandKind::Aux(_))) {
            self.ready.push_back(Record::Sideband(sideband));
        }
    }

    /// Reads the JIT code of a recording that perf made. One of ours has that code in `late-code` instead.
    fn read_jitdump(&mut self, map: &Map, announced: Nanos) {
        if self.file_records.is_ours() {
            return;
        }
        let mut jitdump = match first_available(self.finder.at_path(map)) {
            Ok(found) => Jitdump::new(found.file, map.thread.pid),
            // The file is often deleted after a run. Its code then shows as missing.
            Err(Unavailable::NotFound) => return,
            Err(why) => {
                self.ready.push_back(Record::Warning(Warning::code_unavailable(&map.path, why)));
                return;
            }
        };
        let nanos = |time: JitTime| match time {
            JitTime::Counter(tsc) => {
                self.setup.conversion.and_then(|clock| clock.nanos(tsc)).unwrap_or_default().max(announced)
            }
            JitTime::Monotonic(_) => announced,
        };
        self.runtime_code.entries.extend(jitdump.read(nanos));
        self.runtime_code.entries.make_contiguous().sort_by_key(|runtime_code| runtime_code.since);
        if let Some(offset) = jitdump.unread_from() {
            self.ready.push_back(Record::Warning(Warning::unread_jitdump(map.thread.pid, offset)));
        }
    }

    /// The chunk's `size` bytes are next in the file, unless it comes from a sample and holds them already.
    fn add_chunk(&mut self, mut chunk: Chunk, size: u64) -> Result<(), Damage> {
        self.load_kernels();
        let container = &mut self.file_records.container;
        let is_sample = chunk.joint == Joint::AfterUnsaved;
        let end = container.position.saturating_add(size);
        if let Some(seeker) = &mut self.seeker {
            let unread = chunk.clone();
            let taken = seeker.take(chunk, size, container)?;
            let read = taken.iter().find(|taken| (taken.ring, taken.offset) == (unread.ring, unread.offset));
            self.coverage.observe_trace(read.unwrap_or(&unread), size);
            self.ready.extend(taken.into_iter().map(Record::Trace));
        } else {
            if !is_sample {
                // Snapshots that overlap are trimmed.
                chunk.in_file = (self.setup.mode != TraceMode::Snapshots).then_some(FileOffset(container.position));
                chunk.bytes = container.payload(size)?.into();
                self.coverage.observe_trace(&chunk, size);
            }
            let chunk = if self.setup.mode == TraceMode::Snapshots {
                self.snapshots.join(chunk, !is_sample)
            } else {
                Some(chunk)
            };
            self.ready.extend(chunk.map(Record::Trace));
        }
        if container.position == end { Ok(()) } else { Err(Damage::CutShort) }
    }

    /// Passes on the code of the host's kernel and of the guests'. Only the first call does anything: it comes after
    /// the kernel's mappings, and before anything that needs the code.
    fn load_kernels(&mut self) {
        let Some(maps) = self.kernel_maps.take().filter(|_| self.setup.traces_kernel) else { return };
        let mut stored = self.stored_guests();
        match self.directory.as_ref().map(|directory| directory.join(KERNEL_DIR)).filter(|path| privilege::is_dir(path))
        {
            Some(path) => stored.push((Whose::Host, path)),
            None => {
                let build_id = self.file_records.container.header.build_ids.get(Path::new(Map::KERNEL)).copied();
                let (copy, warning) = kcore::choose(&self.finder.places.caches, build_id, &maps, self.written);
                self.ready.extend(copy.map(|copy| Record::Kernel(Whose::Host, copy.into())));
                self.ready.extend(warning.map(Record::Warning));
            }
        }
        for (whose, path) in stored {
            self.ready.push_back(match kcore::read(&path) {
                Ok(copy) => Record::Kernel(whose, copy.into()),
                Err(error) => Record::Warning(Warning::verbatim(&error.to_string())),
            });
        }
    }

    /// The directory of each guest's kernel that the recording holds.
    fn stored_guests(&mut self) -> Vec<(Whose, PathBuf)> {
        let Some(path) = self.directory.as_ref().map(|directory| directory.join(GUESTS_DIR)) else { return Vec::new() };
        let guest = |entry: PathBuf| {
            let hypervisor = entry.file_name().and_then(|name| name.to_str()?.parse().ok()).map(Pid);
            (Whose::Guest(hypervisor), entry)
        };
        match privilege::entries(&path).map_err(Unavailable::from) {
            Ok(entries) => entries.into_iter().map(guest).collect(),
            // Most recordings have no guests.
            Err(Unavailable::NotFound) => Vec::new(),
            Err(why) => {
                self.ready.push_back(Record::Warning(Warning::code_unavailable(&path, why)));
                Vec::new()
            }
        }
    }

    /// Passes on the runtime code up to `time`, and the gaps and the target's time that follow from the side-band so
    /// far.
    fn end_round(&mut self, time: Nanos) {
        self.load_kernels();
        let time = if self.setup.has_sideband_times { time } else { Nanos::NEVER };
        while let Some(due) = self.runtime_code.entries.pop_front_if(|entry| entry.since <= time) {
            self.ready.push_back(Record::RuntimeCode(due));
        }
        let target_time = self.coverage.advance(self.coverage.newest());
        self.ready.extend(target_time.filter(|_| !self.has_stored_audit));
        self.ready.extend(self.coverage.take_audit_gaps().map(Record::Gap));
        self.coverage.finish();
        // One of our recordings has these gaps as records, since the recorder knew more than a reader can.
        self.ready.extend(self.coverage.gaps.drain(..).filter(|_| !self.file_records.is_ours()).map(Record::Gap));
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        while self.ready.is_empty() && !self.is_done {
            match self.read_record() {
                Ok(has_more) => self.is_done = !has_more,
                Err(damage) => {
                    self.ready.push_back(Record::Gap(self.gap(&damage)));
                    self.is_done = true;
                }
            }
            if self.is_done {
                self.coverage.end_audit(None);
                self.end_round(Nanos::NEVER);
                let shortfall = self.file_records.runtime_code_size.and_then(|size| self.runtime_code.check_size(size));
                self.ready.extend(shortfall.map(Record::Gap));
            }
        }
        self.ready.pop_front()
    }
}

/// With as deep an audit as the file's events allow.
fn audited(coverage: Coverage, setup: &Setup, file: &FileRecords) -> Coverage {
    let Some((attr, follows_threads)) = file.container.header.trace_event(setup.pmu_type).filter(|_| !file.is_ours())
    else {
        return coverage.audited(Depth::Everything, None);
    };
    // perf takes the switches of whole CPUs wherever it may, even if it traces only one task.
    let is_cpu_wide = setup.switches == Switches::CpuWide;
    let knows_target =
        !is_cpu_wide || follows_threads == Some(false) || (follows_threads.is_some() && setup.cpus == Cpus::All);
    let mut coverage = coverage.audited(if knows_target { Depth::Everything } else { Depth::FullRings }, None);
    if knows_target && is_cpu_wide && follows_threads == Some(true) {
        coverage.keep_to(FollowedThreads::new(attr.is_inherited));
    }
    if attr.is_enabled_on_exec {
        coverage.note_enable_on_exec();
    }
    coverage
}

fn data_file(path: &Path) -> PathBuf {
    if privilege::is_dir(path) { path.join(DATA_FILE) } else { path.to_owned() }
}

/// Opens `file_path`. `path` is what the user named: that file, its directory, or `-` for the standard input.
pub fn open_input(path: &Path, file_path: &Path) -> Result<File> {
    let name = path.display();
    if path == "-" {
        anyhow::ensure!(
            !io::IsTerminal::is_terminal(&io::stdin()),
            "- reads a pipe, as in `perf record -o - ... | ptscope report -i -`"
        );
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    match privilege::open_file(file_path, File::open(file_path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && privilege::is_dir(path) => {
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
