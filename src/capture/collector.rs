//! Adds to the stream the code that it needs: mapped files, JIT code, modules and BPF programs.

use std::os::unix::fs::MetadataExt;

use nix::time::{ClockId, clock_gettime};
use rustc_hash::{FxHashMap, FxHashSet};

use super::files::MappedFiles;
use super::generated::Generated;
use super::generated_region::StandIn;
use super::hypervisors::Hypervisors;
use super::kernel::{KernelWatch, LateCopy};
use super::text_watch::TextWatch;
use super::tracepoints::Tracepoints;
use super::vcpus::VcpuWatch;
use super::{moved_text, sys};
use crate::code::jit::JitTime;
use crate::pt::clock::Conversion;
use crate::stream::{
    BuildId, Code, Content, Identity, MAX_WARNINGS, Map, Record, Setup, Sideband, SidebandKind, Source, Switches,
    TraceMode, Unavailable, Warning,
};
use crate::units::{Nanos, Pid};

/// The path that the kernel gives to shared anonymous memory.
const SHARED_ANONYMOUS: &str = "/dev/zero (deleted)";

const MAX_LAG: Nanos = Nanos(50_000_000);

#[derive(Debug, Default)]
pub struct Collector {
    files: MappedFiles,
    /// The warnings so far, each of which is given once.
    warned: FxHashSet<Warning>,
    /// When each file was last mapped in this round.
    latest_maps: FxHashMap<Identity, Nanos>,
    generated: Generated,
    text: TextWatch,
    tracepoints: Tracepoints,
    kernel: Option<KernelWatch>,
    late_copy: Option<LateCopy>,
    /// `None` unless guests could be taken for their hosts.
    hypervisors: Option<Hypervisors>,
    /// `None` unless guests are traced.
    vcpus: Option<VcpuWatch>,
    /// `None` where records go by the monotonic clock, or by one that we cannot read.
    conversion: Option<Conversion>,
    newest: Nanos,
    /// When all that the drain had found had last reached the collector.
    informed_at: Nanos,
}

impl Collector {
    pub(super) fn new(
        setup: &Setup,
        mut tracepoints: Tracepoints,
        kernel: Option<KernelWatch>,
        files: MappedFiles,
    ) -> Collector {
        if setup.traces_kernel && setup.switches == Switches::PerTask {
            tracepoints.keep_to_targets();
        }
        Collector {
            files,
            kernel,
            tracepoints,
            hypervisors: (setup.source == Source::Hardware && !setup.traces_kernel).then(Hypervisors::default),
            vcpus: (setup.traces_kernel && setup.mode != TraceMode::GuestSideband).then(VcpuWatch::default),
            conversion: setup.conversion.filter(|_| setup.source == Source::Hardware),
            ..Collector::default()
        }
    }

    /// Gives each mapping of a round its code, and adds the code that has been made or loaded meanwhile.
    /// It `is_latest` if no other was waiting behind it.
    pub fn process(&mut self, mut round: Vec<Record>, is_latest: bool) -> Vec<Record> {
        let mut out = Vec::with_capacity(round.len());
        self.tracepoints.decode(&mut round);
        let now = self.clock().0();
        if let Some(kernel) = &mut self.kernel {
            round = kernel.process(round, now);
        }
        self.latest_maps.clear();
        if is_latest {
            self.informed_at = self.clock().0();
        }
        for sideband in round.iter().filter_map(Record::sideband) {
            if let SidebandKind::Map(map) = &sideband.kind {
                let latest = self.latest_maps.entry(map.identity).or_default();
                *latest = sideband.time.max(*latest);
            }
        }
        for mut record in round {
            match &mut record {
                Record::Sideband(sideband) => self.observe(sideband, &mut out),
                Record::Round => self.look(false, &mut out),
                _ => {}
            }
            out.push(record);
        }
        match self.late_copy.as_mut().map(|late| late.hold(std::mem::take(&mut out), is_latest)) {
            Some(true) => self.finish_late_copy(),
            _ => out,
        }
    }

    /// The rounds will wait until the kernel has been copied.
    pub(super) fn wait_for(&mut self, copy: LateCopy) {
        self.late_copy = Some(copy);
    }

    fn finish_late_copy(&mut self) -> Vec<Record> {
        let Some(late) = self.late_copy.take() else { return Vec::new() };
        let (mut records, watch) = late.finish(self.clock().0());
        match watch {
            Ok(watch) => self.kernel = Some(watch),
            // Its flow will be a gap of missing code.
            Err(error) => records.insert(0, Record::Warning(Warning::verbatim(&format!("{error:#}")))),
        }
        records
    }

    /// What is still to be had once tracing has ended.
    pub fn finish(&mut self) -> Vec<Record> {
        let mut out = self.finish_late_copy();
        let now = self.clock().0();
        self.kernel.iter_mut().for_each(|kernel| kernel.update(now, &mut out));
        self.look(true, &mut out);
        out
    }

    fn look(&mut self, is_last: bool, out: &mut Vec<Record>) {
        let (clock, nanos) = self.clock();
        let now = clock();
        if let Some(hypervisors) = &mut self.hypervisors {
            hypervisors.update(now, out);
        }
        if let Some((vcpus, conversion)) = self.vcpus.as_mut().zip(self.conversion) {
            vcpus.update(|| conversion.nanos(sys::read_tsc()).unwrap_or_default(), is_last, out);
        }
        // Further behind, `/proc` may show a program or a library whose records have yet to come.
        if is_last || clock() - self.newest.max(self.informed_at) < MAX_LAG {
            self.text.update(&self.files, &clock, is_last, out);
        }
        self.generated.update(&clock, is_last, nanos, out);
    }

    /// What tells the time, and what turns a JIT compiler's times into ours.
    fn clock(&self) -> (impl Fn() -> Nanos + use<>, impl Fn(JitTime) -> Nanos + use<>) {
        let (conversion, newest) = (self.conversion, self.newest);
        let monotonic =
            clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Nanos(0), |time| std::time::Duration::from(time).into());
        let clock = move || conversion.and_then(|conversion| conversion.nanos(sys::read_tsc())).unwrap_or(newest);
        let now = clock();
        (clock, move |time| match time {
            JitTime::Monotonic(time) => now - (monotonic - time),
            JitTime::Counter(tsc) => {
                conversion.and_then(|conversion| conversion.nanos(tsc)).unwrap_or_default().min(now)
            }
        })
    }

    fn observe(&mut self, sideband: &mut Sideband, out: &mut Vec<Record>) {
        self.newest = self.newest.max(sideband.time);
        if let Some(hypervisors) = &mut self.hypervisors {
            hypervisors.observe(sideband);
        }
        self.text.observe(sideband, out);
        match &mut sideband.kind {
            // The page holds copies of probed instructions, which are decoded where they came from.
            SidebandKind::Map(map) if map.path.as_os_str() == Map::UPROBES => {}
            // Each of our own decoders maps tens of megabytes for its generated code, and reading would fill them.
            SidebandKind::Map(map)
                if map.thread.pid.0 == std::process::id() && map.path.as_os_str() == SHARED_ANONYMOUS => {}
            SidebandKind::Map(map) if !map.start.is_kernel() => self.collect(map, sideband.time, out),
            &mut SidebandKind::Exit(thread) if self.generated.was_last(thread) => self.end(thread.pid, out),
            &mut SidebandKind::Comm { thread, exec: true, .. } => {
                let (clock, nanos) = self.clock();
                self.generated.exec(thread, sideband.time, &clock, nanos, out);
            }
            &mut SidebandKind::Fork { child, parent, existing: false } if child.pid != parent.pid => {
                self.generated.fork(parent.pid, child, sideband.time);
            }
            _ => {}
        }
    }

    fn end(&mut self, process: Pid, out: &mut Vec<Record>) {
        let (clock, nanos) = self.clock();
        self.generated.end(process, &clock, nanos, out);
    }

    /// Whether the file of `code` has been written to since `map` was announced at `time`. Only a build-id would prove
    /// that it still has the same content.
    fn was_overwritten(&self, code: &Code, map: &Map, time: Nanos) -> bool {
        /// A file's times lag by up to one tick of the kernel's clock.
        const TICK: Nanos = Nanos(10_000_000);
        let Content::Elf(files) = &code.content else { return false };
        if map.identity == Identity::Build(code.id) || !map.is_file() || time == Nanos(0) {
            return false;
        }
        // The broker hands over some files as copies in memory, whose times are their own.
        let metadata = files.code.open().ok().and_then(|file| file.metadata().ok()).filter(|each| each.nlink() != 0);
        let age = metadata.and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
        let is_mapped_again = self.latest_maps.get(&map.identity).is_some_and(|&latest| latest > time);
        age.is_some_and(|age| self.clock().0() - age.into() + if is_mapped_again { TICK } else { Nanos(0) } > time)
    }

    fn collect(&mut self, map: &mut Map, time: Nanos, out: &mut Vec<Record>) {
        let announced = map.clone();
        let code = self.files.code(map);
        if code.as_ref().is_ok_and(|code| self.was_overwritten(code, &announced, time)) {
            self.generated.remove_within(map);
            self.text.remove_under(map);
            // Without an id, a reader would take whatever is at the path by then.
            map.identity = Identity::Build(BuildId::OVERWRITTEN);
            return map.set_code(Err(Unavailable::Overwritten));
        }
        let failure = code.as_ref().err().copied();
        map.set_code(code);
        if let Some(inner) = self.files.embedded(map) {
            self.generated.remove_within(map);
            self.text.remove_under(map);
            *map = inner;
            return;
        }
        let Some(why) = failure.filter(|_| !self.files.was_collected(map)) else {
            self.generated.remove_within(map);
            return if map.is_file() {
                self.text.add(announced, time)
            };
        };
        let first_bytes = (!map.is_file()).then(|| self.generated.read_start(map)).flatten();
        if let Some(original) = moved_text::original(map, &mut self.files) {
            self.generated.remove_within(map);
            self.text.add(Map { code: announced.code, ..original.clone() }, time);
            *map = original;
            return;
        }
        self.text.remove_under(map);
        if map.is_jitdump() {
            self.generated.add_jitdump(map, self.files.peek(map).map(|found| found.opened.file), time);
            return;
        }
        // The process's memory is the next best thing.
        let file = map.is_file().then(|| self.files.peek(map)).flatten();
        self.generated.add(map, first_bytes.or(file.map(|found| StandIn::File(found.opened.file.into()))), time);
        // Whoever reads the recording can tell for themselves that a file is not there, but not why.
        let warning = Warning::not_saved(&map.path, why);
        if why != Unavailable::NotFound && self.warned.len() < MAX_WARNINGS && self.warned.insert(warning.clone()) {
            out.push(Record::Warning(warning));
        }
    }
}
