//! Picks the process to replay, and finds its threads' turns and its mappings in the index.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashSet;

use crate::code::Mapping;
use crate::pipeline::{Grain, Index, IndexedPiece};
use crate::profile::{Crash, Report};
use crate::session::Recording;
use crate::stacks::{Between, Change, Detail, Selection, StreamEvent};
use crate::stream::ProbedCall;
use crate::units::{Pid, Thread, Tid, Tsc};

/// One of a thread's turns.
#[derive(Clone, Copy, Debug)]
pub struct ThreadTurn {
    /// An index into [`Process::pieces`], and one into that piece's turns.
    pub piece: usize,
    pub index: usize,
    /// Unlike the timestamps of different CPUs, these never run backwards within a thread.
    pub start: Tsc,
    pub end: Tsc,
    pub follows_gap: bool,
}

#[derive(Debug)]
pub struct ProcessThread {
    pub tid: Tid,
    pub name: String,
    pub turns: Vec<ThreadTurn>,
    pub exit: Tsc,
}

pub struct Process<'a> {
    pub recording: &'a Recording,
    pub jobs: NonZeroUsize,
    pub index: &'a Index,
    pub pieces: Vec<IndexedPiece<'a>>,
    /// Of the whole recording.
    pub report: Report,
    pub pid: Pid,
    /// The selected part of the time for which it ran one program.
    pub time: Range<Tsc>,
    /// In order of their ids.
    pub threads: Vec<ProcessThread>,
    /// All that it had in that time, the earliest first.
    pub mappings: Vec<Mapping>,
    /// The calls that `--when` has saved, the hit first.
    pub probed: Vec<ProbedCall>,
}

/// The one that has crashed, or else the one with the hit, or else the busiest.
fn choose(report: &Report, probed: &[ProbedCall], selection: &Selection) -> Option<Pid> {
    let is_selected = |tid: Tid| selection.tids.is_empty() || selection.tids.contains(&tid);
    let of_host = report.threads.iter().filter(|thread| thread.vm.is_none() && thread.tid.is_some_and(is_selected));
    let pids = Vec::from_iter(of_host.filter_map(|thread| thread.pid).filter(|&pid| pid != Pid(0)));
    let notable = report.crash.iter().map(|crash| crash.pid).chain(probed.first().map(|hit| hit.pid));
    notable.filter(|pid| pids.contains(pid)).chain(pids.first().copied()).next()
}

impl<'a> Process<'a> {
    /// Makes the index.
    pub fn find(recording: &'a Recording, jobs: NonZeroUsize) -> Result<Process<'a>> {
        let whole = || recording.clone().selecting(Selection::default()).decode(jobs, Detail::FUNCTIONS, &mut ());
        let profile = recording.decode_and_index(jobs, Grain::FINE, &RwLock::new(Detail::FUNCTIONS), &mut ());
        let (report, index) = (profile.unwrap_or_else(whole).report(), recording.index(jobs, Grain::FINE));
        let calls =
            index.events().filter_map(|(_, event)| if let StreamEvent::Call(call) = event { Some(call) } else { None });
        let probed = Vec::from_iter(calls.map(|call| ProbedCall::clone(call)));
        let pid = choose(&report, &probed, &recording.selection).context(
            "no process has run in this recording, or none with such a thread; `ptscope report --by thread` lists them",
        )?;
        let mut process = Process {
            recording,
            jobs,
            index,
            pieces: index.pieces().collect(),
            report,
            pid,
            time: recording.selection.window(&recording.setup),
            threads: Vec::new(),
            mappings: Vec::new(),
            probed: probed.into_iter().filter(|call| call.pid == pid).collect(),
        };
        process.keep_to_one_program();
        process.find_threads();
        ensure!(!process.threads.is_empty(), "process {pid} has not run in that time; widen --time");
        let is_of_another = |tid: &&Tid| process.threads.iter().all(|thread| thread.tid != **tid);
        if let Some(tid) = recording.selection.tids.iter().find(is_of_another) {
            bail!("thread {tid} has not run in process {pid} in that time; name the threads of one process");
        }
        process.find_mappings();
        Ok(process)
    }

    fn changes(&self) -> impl Iterator<Item = (Tsc, Thread, &'a Change)> + use<'a> {
        let pid = self.pid;
        self.index.events().filter_map(move |(time, event)| match event {
            StreamEvent::Change(thread, change) if thread.pid == pid => Some((time?, *thread, change)),
            _ => None,
        })
    }

    /// That of this process, if it is selected.
    pub fn crash(&self) -> Option<&Crash> {
        let is_selected = |crash: &&Crash| {
            let time = crash.time_ns.and_then(|time| self.recording.setup.tsc(time));
            crash.pid == self.pid && time.map_or(self.time.end == Tsc::NEVER, |time| self.time.contains(&time))
        };
        self.report.crash.as_deref().filter(is_selected)
    }

    /// An exec gives all addresses new meanings. This takes the program of the hit, or else the last.
    fn keep_to_one_program(&mut self) {
        let hit = self.probed.first().and_then(|hit| self.recording.setup.tsc(hit.start_ns));
        let moment = hit.filter(|hit| self.time.contains(hit)).unwrap_or(self.time.end.just_before());
        for (time, ..) in self.changes().filter(|(.., change)| matches!(change, Change::Execed(_))) {
            match time <= moment {
                true => self.time.start = self.time.start.max(time),
                false => self.time.end = self.time.end.min(time),
            }
        }
    }

    fn find_threads(&mut self) {
        let mut by_tid = BTreeMap::<Tid, Vec<_>>::new();
        for (piece, indexed) in self.pieces.iter().enumerate() {
            for (index, turn) in indexed.starts.turns.iter().enumerate() {
                let (start, end) = (Tsc::order(turn.time), Tsc::order(turn.end));
                let is_own = turn.thread.pid == self.pid && self.recording.selection.has_thread(turn.thread);
                if is_own && start < self.time.end && self.time.start <= end {
                    let own = ThreadTurn { piece, index, start, end, follows_gap: turn.after == Between::Gap };
                    by_tid
                        .entry(turn.thread.tid)
                        .or_default()
                        .push(((turn.instructions.start, turn.instructions.end), own));
                }
            }
        }
        for (tid, mut numbered) in by_tid {
            numbered.sort_by_key(|&(instructions, _)| instructions);
            let mut now = Tsc::EARLIEST;
            let in_order = |(_, turn): (_, ThreadTurn)| {
                let start = turn.start.max(now);
                now = turn.end.max(start);
                ThreadTurn { start, end: now, ..turn }
            };
            let turns = numbered.into_iter().map(in_order).collect();
            let named = self.report.threads.iter().find(|thread| thread.tid == Some(tid) && thread.vm.is_none());
            let name = named.map_or(String::new(), |thread| thread.comm.clone());
            self.threads.push(ProcessThread { tid, name, turns, exit: Tsc::NEVER });
        }
        for (time, gone, _) in self.changes().filter(|(.., change)| **change == Change::Exited) {
            if let Ok(index) = self.threads.binary_search_by_key(&gone.tid, |thread| thread.tid) {
                self.threads[index].exit = time;
            }
        }
    }

    fn find_mappings(&mut self) {
        let (mut spaces, mut origins) = (FxHashSet::default(), FxHashSet::default());
        let timeslices = self.pieces.iter().flat_map(IndexedPiece::timeslices);
        let own = timeslices
            .filter(|each| each.thread.pid == self.pid && each.start < self.time.end && self.time.start < each.end);
        for timeslice in own.filter(|each| spaces.insert(Arc::as_ptr(&each.space))) {
            let with_code = timeslice.space.mappings().iter().filter(|mapping| mapping.code.is_ok());
            self.mappings.extend(with_code.filter(|mapping| origins.insert(Arc::as_ptr(mapping.origin()))).cloned());
        }
        self.mappings.sort_by_key(|mapping| (mapping.origin().0, mapping.addresses().start));
    }
}
