//! Watches the text of mapped ELF files for changes, such as hot patches, and gives each its time.
//!
//! A process is read after it has run, at a pace that keeps the cost under a hundredth of a CPU. A change of protection
//! has it read at once, since the kernel announces that with an MMAP record.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::changes::LEAD;
use super::files::MappedFiles;
use super::synthesize;
use super::text_pages::{Inspection, PAGE, Pages, Text};
use crate::stream::{Map, Memory, Record, RuntimeCode, Sideband, SidebandKind};
use crate::units::{Address, Cpu, FileOffset, Nanos, Pid, Thread, Tid};

/// The shortest time between two readings of a process that has not changed a protection.
const MIN_PERIOD: Nanos = Nanos(200_000_000);
/// An MMAP record has reached the collector so long after its mapping shows in `/proc`.
const CONFIRMATION: Nanos = Nanos(120_000_000);
/// After a reading, so many times its cost passes without one.
const RESPITE: u64 = 500;
/// So much reading can be done at once, after a quiet time.
const MAX_BURST: Nanos = Nanos(2_000_000);
const MAX_TRIED_THREADS: usize = 4;
/// Changes within so many bytes are taken for one patch.
const MAX_PATCH: u64 = 16;

/// What a reading costs, in nanoseconds. Estimates keep the pace the same on a machine that is busy or emulated.
const READING_COST: u64 = 30_000;
const COST_PER_LINE_OF_MAPS: u64 = 700;
const COST_PER_WATCHED_MAPPING: u64 = 1_500;
const COST_PER_PAGE: u64 = 15;
const COST_PER_COMPARED_PAGE: u64 = 3_000;

/// An MMAP record for text that was mapped already.
#[derive(Clone, Debug)]
struct Announcement {
    time: Nanos,
    addresses: Range<Address>,
    is_writable: bool,
    /// Whether it is that of a further segment, which the kernel has merged with the one before.
    adds_text: bool,
}

/// The text of one load of a file.
#[derive(Clone, Debug)]
struct Watched {
    /// Without its code, which would keep the file open.
    map: Arc<Map>,
    text: Option<Arc<Text>>,
    /// When its process got it.
    since: Nanos,
    /// When the last reading began. Zero for text that was mapped before tracing, until it is read.
    read_at: Nanos,
    pages: Arc<Pages>,
    /// The last records' times and edits, for an announcement that comes late.
    emitted: Vec<(Nanos, Arc<Memory>)>,
    /// The MMAP records that have come for it since the last reading.
    announcements: Vec<Announcement>,
    replacement: Replacement,
    /// Whether the last reading found some of it writable and executable.
    was_writable: bool,
}

/// What a reading has found of one load of a file.
struct Found {
    pages: Pages,
    is_writable: bool,
    /// Whether text that was announced is no longer there to be read.
    has_missed: bool,
}

/// Whether something else is mapped in the place of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Replacement {
    None,
    /// The last reading has found it, and its MMAP record may be on its way.
    Suspected,
    /// No MMAP record has ended the watch, so what is there counts as changed text of the file.
    Confirmed,
}

#[derive(Debug, Default)]
struct Process {
    threads: FxHashSet<Tid>,
    /// When it began its program.
    since: Nanos,
    watched: Vec<Watched>,
    next_reading: Nanos,
}

#[derive(Debug, Default)]
pub struct TextWatch {
    processes: FxHashMap<Pid, Process>,
    running: FxHashMap<Option<Cpu>, Pid>,
    /// The processes that have run since their last reading.
    have_run: FxHashSet<Pid>,
    /// Those that have an announcement.
    urgent: FxHashSet<Pid>,
    /// Readings that are not urgent wait until then.
    resting_until: Nanos,
}

impl TextWatch {
    pub fn observe(&mut self, &Sideband { time, cpu, thread, ref kind }: &Sideband, out: &mut Vec<Record>) {
        match *kind {
            SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_) => {
                self.running.insert(cpu, thread.pid);
                self.have_run.insert(thread.pid);
            }
            SidebandKind::Switch { out: true, .. } => {
                self.running.remove(&cpu);
                self.have_run.insert(thread.pid);
            }
            SidebandKind::Fork { child, parent, existing } => {
                // A round gives one CPU's records after the other, so the child's own may have come first.
                let is_new = !existing && child.pid != parent.pid;
                if is_new && self.processes.get(&child.pid).is_none_or(|process| process.since < time) {
                    let watched = self.processes.get(&parent.pid).map(|parent| parent.watched.clone());
                    let mut process = Process { watched: watched.unwrap_or_default(), ..Process::beginning(time) };
                    // Its edits must come after the FORK record, which gives it the parent's.
                    process.watched.iter_mut().for_each(|watched| watched.since = time + Nanos(1));
                    self.processes.insert(child.pid, process);
                }
                self.processes.entry(child.pid).or_default().threads.insert(child.tid);
            }
            SidebandKind::Comm { thread, exec: true, .. } => {
                let mut earlier = self.processes.remove(&thread.pid).unwrap_or_default();
                // The new program's first mappings may have come before this record, from another CPU.
                let watched = earlier.watched.extract_if(.., |watched| watched.since >= time).collect();
                earlier.miss_reading(thread.pid, out);
                let threads = FxHashSet::from_iter([thread.tid]);
                self.processes.insert(thread.pid, Process { threads, watched, ..Process::beginning(time) });
            }
            SidebandKind::Exit(thread) => {
                let is_last = |process: &mut Process| process.threads.remove(&thread.tid) && process.threads.is_empty();
                if self.processes.get_mut(&thread.pid).is_some_and(is_last) {
                    self.processes
                        .remove(&thread.pid)
                        .iter_mut()
                        .for_each(|process| process.miss_reading(thread.pid, out));
                }
            }
            _ => {}
        }
    }

    /// Stops watching what `map` has replaced.
    pub fn remove_under(&mut self, map: &Map) {
        if let Some(process) = self.processes.get_mut(&map.thread.pid) {
            process.watched.retain(|watched| !map.replaces(&watched.map));
        }
    }

    /// `map` is text of an ELF file, with the identity that the kernel gave it.
    pub fn add(&mut self, map: Map, time: Nanos) {
        self.remove_under(&map);
        let process = self.processes.entry(map.thread.pid).or_insert_with(|| Process::beginning(time));
        process.threads.insert(map.thread.tid);
        let (pid, addresses) = (map.thread.pid, map.start..map.start.plus(map.length));
        let mut announcement =
            Announcement { time, addresses: addresses.clone(), is_writable: map.is_writable(), adds_text: false };
        let is_same = |old: &&mut Watched| old.map.file_start() == map.file_start() && old.map.path == map.path;
        let watched = match process.watched.iter_mut().find(is_same) {
            Some(watched) => {
                let whole = Arc::make_mut(&mut watched.map);
                let (start, end) =
                    (whole.start.min(addresses.start), whole.start.plus(whole.length).max(addresses.end));
                announcement.adds_text = !announcement.is_writable && end.0 - start.0 > whole.length;
                (whole.offset, whole.start) = (FileOffset(start.0.wrapping_sub(whole.file_start())), start);
                (whole.length, whole.identity) = (end.0 - start.0, map.identity);
                watched.text = None;
                watched
            }
            None if announcement.is_writable => process.watched.push_mut(Watched::new(map, time)),
            None => return process.watched.push(Watched::new(map, time)),
        };
        watched.announcements.push(announcement);
        self.urgent.insert(pid);
    }

    /// Reads the processes that are due, and with `is_last` all that have run.
    pub fn update(&mut self, files: &MappedFiles, now: &impl Fn() -> Nanos, is_last: bool, out: &mut Vec<Record>) {
        let started = now();
        self.have_run.extend(self.running.values());
        self.have_run.retain(|pid| self.processes.contains_key(pid));
        let next_reading = |pid: &Pid| self.processes[pid].next_reading;
        let mut due =
            Vec::from_iter(self.have_run.iter().copied().filter(|pid| is_last || next_reading(pid) <= started));
        due.sort_by_key(next_reading);
        due.retain(|pid| !self.urgent.contains(pid));
        let urgent = std::mem::take(&mut self.urgent).into_iter().map(|pid| (pid, true));
        for (pid, is_urgent) in urgent.chain(due.into_iter().map(|pid| (pid, is_last))) {
            if !is_urgent && self.resting_until > started {
                break;
            }
            self.have_run.remove(&pid);
            let Some(process) = self.processes.get_mut(&pid) else { continue };
            let respite = Nanos(RESPITE * process.read(pid, files, now, out).0);
            process.next_reading = started + respite.max(MIN_PERIOD);
            if process.watched.iter().any(|watched| watched.replacement == Replacement::Suspected) {
                process.next_reading = started + CONFIRMATION;
                self.have_run.insert(pid);
            }
            if !is_urgent {
                self.resting_until = self.resting_until.max(started - Nanos(RESPITE * MAX_BURST.0)) + respite;
            }
        }
    }
}

impl Process {
    /// Most processes end before their first reading, and cost nothing.
    fn beginning(since: Nanos) -> Process {
        Process {
            since,
            next_reading: if since == Nanos(0) { since } else { since + MIN_PERIOD },
            ..Process::default()
        }
    }

    /// It has ended, or is not ours to inspect.
    fn miss_reading(&mut self, pid: Pid, out: &mut Vec<Record>) {
        for watched in &mut self.watched {
            watched.replacement = Replacement::None;
            if !watched.announcements.is_empty() {
                out.extend(watched.give_up_announced(pid));
            }
        }
    }

    /// Returns what that has cost.
    fn read(&mut self, pid: Pid, files: &MappedFiles, now: &impl Fn() -> Nanos, out: &mut Vec<Record>) -> Nanos {
        let began = now();
        // A leader that has exited shows no memory, and other threads come and go.
        let tids = std::iter::once(Tid(pid.0)).chain(std::iter::once_with(|| synthesize::threads_of(pid)).flatten());
        let mut threads = tids.map(|tid| Thread { pid, tid }).take(MAX_TRIED_THREADS);
        let Some((thread, mut inspection)) = threads.find_map(|thread| Some((thread, Inspection::of(thread)?))) else {
            self.miss_reading(pid, out);
            return Nanos(READING_COST);
        };
        let (mut pages, mut compared) = (0, 0);
        for watched in &mut self.watched {
            pages += watched.map.length / PAGE;
            if let Some(found) = watched.read(thread, &mut inspection, files, &mut compared) {
                out.extend(watched.advance(pid, found, began..now()));
            }
        }
        let of_mappings =
            inspection.maps.len() as u64 * COST_PER_LINE_OF_MAPS + self.watched.len() as u64 * COST_PER_WATCHED_MAPPING;
        Nanos(READING_COST + of_mappings + pages * COST_PER_PAGE + compared * COST_PER_COMPARED_PAGE)
    }
}

impl Watched {
    fn new(map: Map, time: Nanos) -> Watched {
        let (emitted, announcements, pages) = Default::default();
        Watched {
            map: map.into(),
            text: None,
            since: time,
            read_at: time,
            pages,
            emitted,
            announcements,
            replacement: Replacement::None,
            was_writable: false,
        }
    }

    /// The pages that differ from the file now, if that can be told.
    fn read(
        &mut self,
        thread: Thread,
        inspection: &mut Inspection,
        files: &MappedFiles,
        compared: &mut u64,
    ) -> Option<Found> {
        let suspects = inspection.suspects(&self.map)?;
        self.replacement = match suspects.is_replaced {
            false => Replacement::None,
            true if self.replacement == Replacement::None => Replacement::Suspected,
            true => Replacement::Confirmed,
        };
        if self.replacement == Replacement::Suspected {
            return None;
        }
        let mut found = Pages::default();
        if !suspects.pages.is_empty() {
            let open = || Text::of(files.peek(&Map { thread, ..Map::clone(&self.map) })?.opened.file).map(Arc::new);
            let text = self.text.take().or_else(open)?;
            *compared += suspects.pages.len() as u64;
            found = inspection.compare(&suspects.pages, &self.map, self.text.insert(text))?;
        }
        let address = |offset: FileOffset| Address(self.map.file_start()).plus(offset.0);
        let is_seen = |address: Address| suspects.seen.iter().any(|range| range.contains(&address));
        // An announcement may be that of a new load, which has none of the old changes.
        let is_announced = |address: Address| self.announcements.iter().any(|each| each.addresses.contains(&address));
        found.complete(&self.pages, |offset| is_seen(address(offset)) || is_announced(address(offset)));
        let has_missed = !self.announcements.iter().all(|each| is_seen(each.addresses.start));
        Some(Found { pages: found, is_writable: suspects.is_writable, has_missed })
    }

    /// A `reading` has `found` these pages. Returns the records of the edits that follow for the process `pid`.
    fn advance(&mut self, pid: Pid, found: Found, reading: Range<Nanos>) -> Vec<Record> {
        let Found { pages: found, is_writable, has_missed } = found;
        let changes = found.changes_since(&self.pages);
        let mut announcements = std::mem::take(&mut self.announcements);
        announcements.sort_by_key(|announcement| announcement.time);
        let mut times = Vec::from_iter(announcements.iter().map(|announcement| announcement.time));
        if !changes.is_empty() {
            let latest = self.emitted.last().map_or(Nanos(0), |&(since, _)| since).max(self.since);
            let Range { start, end } = self.time_of(&changes, &announcements, reading.end);
            let (start, end) = (start.max(latest), if has_missed { reading.end } else { end });
            if start < end {
                self.emitted.push((start, found.edits(changes).into()));
                times.push(start);
            }
            self.emitted.push((end.max(start), found.edits(Vec::new()).into()));
            times.push(end.max(start));
        }
        times.sort();
        times.dedup();
        // An MMAP record brings the file's own text back, so the edits are repeated after each.
        let edits_at = |time: Nanos| match self.emitted.iter().rfind(|&&(since, _)| since <= time) {
            Some((_, edits)) => (time, Memory::clone(edits)),
            None => (time, Pages::default().edits(Vec::new())),
        };
        let record = |(since, edits)| Record::RuntimeCode(RuntimeCode::of_edits(since, pid, &self.map, edits));
        let edits = times.into_iter().map(edits_at).map(record).collect();
        self.emitted.drain(..self.emitted.len().saturating_sub(3));
        (self.pages, self.read_at, self.was_writable) = (found.into(), reading.start, is_writable);
        edits
    }

    /// The last reading still tells of what was announced before it. Pages whose protection has changed since are not
    /// known.
    fn give_up_announced(&mut self, pid: Pid) -> Vec<Record> {
        let mut unread = Vec::from_iter(self.announcements.extract_if(.., |each| each.time >= self.read_at));
        let found = Found { pages: Pages::clone(&self.pages), is_writable: self.was_writable, has_missed: false };
        let mut records = self.advance(pid, found, self.read_at..self.read_at);
        // A library that is loaded again is announced as a whole.
        unread
            .retain(|each| !each.adds_text && each.addresses != (self.map.start..self.map.start.plus(self.map.length)));
        let offset = |address: Address| FileOffset(address.0.wrapping_sub(self.map.file_start()));
        let start = unread.iter().map(|each| offset(each.addresses.start)).min();
        let pages =
            start.zip(unread.iter().map(|each| offset(each.addresses.end)).max()).map(|(start, end)| start..end);
        let edits = self.pages.edits(Vec::from_iter(pages));
        let record = |each: &Announcement| RuntimeCode::of_edits(each.time, pid, &self.map, edits.clone());
        records.extend(unread.iter().map(record).map(Record::RuntimeCode));
        records
    }

    /// When `changes` were made, which a reading has found by `now`.
    fn time_of(&self, changes: &[Range<FileOffset>], announcements: &[Announcement], now: Nanos) -> Range<Nanos> {
        let covers = |announcement: &&Announcement, change: &Range<FileOffset>| {
            announcement.addresses.contains(&Address(self.map.file_start()).plus(change.start.0))
        };
        let own = announcements.iter().filter(|each| changes.iter().any(|change| covers(each, change)));
        let are_announced = changes.iter().all(|change| own.clone().any(|each| covers(&each, change)));
        // Of several patches, some may have come earlier and in another way.
        let is_one_patch = changes.iter().all(|change| change.end.0 - changes[0].start.0 <= MAX_PATCH);
        let is_dated = are_announced && is_one_patch && !self.was_writable;
        match own.clone().next().zip(own.clone().next_back()).filter(|_| is_dated) {
            // Text that is not writable was changed while it could not run.
            Some((first, last)) => first.time..if last.is_writable { now } else { last.time },
            None if self.read_at == Nanos(0) => Nanos(0)..Nanos(0),
            None => self.read_at - LEAD..now,
        }
    }
}
