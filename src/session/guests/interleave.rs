//! Puts guests' side-band into their host's stream, on the host's clock and with ids of their own.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::arriving::{Arriving, Next};
use super::matching::Matched;
use crate::pipeline::{Records, SidebandOrder};
use crate::pt::clock::Conversion;
use crate::recording::Reader;
use crate::stream::{Fact, Gap, Map, Record, Setup, Sideband, SidebandKind, TaskEvent, Vm, Warning, Whose};
use crate::units::{Cpu, Nanos, Thread};

/// How long the host's trace waits for a guest that streams. It may be sending a large program.
const PATIENCE: Duration = Duration::from_secs(10);

pub enum Source {
    Stored(Box<Reader>),
    Live(Box<Arriving>),
}

pub struct GuestStream {
    source: Source,
    matched: Matched,
    vm: Vm,
    /// On the host's clock.
    order: SidebandOrder,
    /// Up to when `order` has all records.
    complete_until: Nanos,
    /// Up to when the host's trace has gone on without them. Their switches would come too late.
    passed_over_until: Nanos,
    /// Whether the last round that was waited for did not come. The host's trace waits again once one has.
    is_late: bool,
    /// The latest switch on each CPU before the host's first record. A guest may have been recorded for hours by then.
    early_switches: BTreeMap<Option<Cpu>, Sideband>,
}

impl GuestStream {
    pub fn new(setup: &Setup, source: Source, matched: Matched, vm: Vm) -> GuestStream {
        let (order, early_switches) = (SidebandOrder::new(setup), BTreeMap::new());
        GuestStream {
            source,
            matched,
            vm,
            order,
            complete_until: Nanos(0),
            passed_over_until: Nanos(0),
            is_late: false,
            early_switches,
        }
    }

    /// Reads one round, and adds its records up to `limit` to `out`. False if there are no more up to there.
    fn advance(&mut self, limit: Nanos, has_host_begun: bool, out: &mut VecDeque<Record>) -> bool {
        let has_read = self.complete_until < limit && self.read_round(out);
        for sideband in self.order.take_until(limit.min(self.complete_until)) {
            match sideband.kind {
                SidebandKind::Switch { .. } if sideband.time <= self.passed_over_until => {}
                SidebandKind::Switch { .. } if !has_host_begun => {
                    drop(self.early_switches.insert(sideband.cpu, sideband))
                }
                SidebandKind::Lost { .. } => {
                    self.early_switches.remove(&sideband.cpu);
                    out.push_back(Record::Sideband(sideband));
                }
                SidebandKind::Task(_) if !has_host_begun => {}
                _ => out.push_back(sideband.into_record()),
            }
        }
        if !has_read {
            out.extend(std::mem::take(&mut self.early_switches).into_values().map(Record::Sideband));
        }
        if !has_read && self.complete_until < limit {
            self.pass_over(limit, out);
        }
        has_read
    }

    fn is_behind(&self) -> bool {
        self.complete_until < self.passed_over_until
    }

    /// The side-band has ended or is late, so nobody is known to run from its end until `limit`.
    fn pass_over(&mut self, limit: Nanos, out: &mut VecDeque<Record>) {
        if !self.is_behind() {
            let unknown = self.vm.thread(Thread::UNKNOWN, None);
            let end = |&(_, cpu): &(_, Cpu)| Sideband::end_of_switches(self.vm.cpu(cpu), unknown, self.complete_until);
            out.extend(self.matched.runners.iter().map(end).map(Record::Sideband));
        }
        self.passed_over_until = limit;
    }

    /// False if there is none, for now or for good.
    fn read_round(&mut self, out: &mut VecDeque<Record>) -> bool {
        let patience = if self.is_late { Duration::ZERO } else { PATIENCE };
        let next = match &mut self.source {
            Source::Stored(reader) => next_stored(reader),
            Source::Live(guest) => guest.next(patience),
        };
        self.is_late = matches!(next, Next::Late);
        let round = match next {
            Next::Round(round) => round,
            Next::Late => return false,
            Next::End => {
                // The survey of a stored side-band, or the last record of a streamed one, has said where it ends.
                if self.matched.time.end != Nanos::NEVER {
                    self.complete_until = self.matched.time.end;
                }
                return false;
            }
        };
        for record in round {
            self.tell_of(&record, out);
            match record {
                Record::Kernel(Whose::Host, copy) => out.push_back(Record::Kernel(self.vm.kernel_pid().kernel(), copy)),
                Record::RuntimeCode(code) => {
                    let mapping = self.translate(Sideband::mapping(&code, code.since));
                    mapping.into_iter().for_each(|mapping| self.order.hold(mapping));
                }
                Record::Sideband(sideband) => self.translate(sideband).into_iter().for_each(|own| self.order.push(own)),
                Record::Fact(Fact::End { time_ns }) => self.matched.time.end = self.matched.on_host(time_ns, None),
                Record::Round => self.complete_until = self.order.end_round(),
                _ => {}
            }
        }
        true
    }

    /// Adds what a survey would have found in `record`, if the side-band has had none.
    fn tell_of(&self, record: &Record, out: &mut VecDeque<Record>) {
        let Source::Live(guest) = &self.source else { return };
        match record {
            Record::Warning(warning) => {
                out.push_back(Record::Warning(Warning::of_guest_sideband(&guest.path, &warning.to_string())))
            }
            Record::Sideband(Sideband { kind: SidebandKind::Lost { .. }, .. }) => {
                out.push_back(Record::Gap(Gap::lost_guest_records(self.matched.hypervisor)))
            }
            _ => {}
        }
    }

    fn take_problems(&mut self, has_host_ended: bool) -> Vec<Warning> {
        let Source::Live(guest) = &mut self.source else { return Vec::new() };
        if has_host_ended {
            guest.finish();
        }
        std::mem::take(&mut guest.problems)
    }

    /// `None` for a record that the host's stream has no use for.
    fn translate(&self, Sideband { time, cpu, thread, kind }: Sideband) -> Option<Sideband> {
        let time = self.matched.on_host(time, cpu);
        if time >= self.matched.time.end {
            return None;
        }
        let own = |thread| self.vm.thread(thread, cpu);
        let kind = match kind {
            SidebandKind::Map(map) => SidebandKind::Map(Map { thread: own(map.thread), ..*map }.into()),
            SidebandKind::Comm { thread, name, exec } => SidebandKind::Comm { thread: own(thread), name, exec },
            SidebandKind::Fork { child, parent, existing } => {
                SidebandKind::Fork { child: own(child), parent: own(parent), existing }
            }
            SidebandKind::Exit(thread) => SidebandKind::Exit(own(thread)),
            // Until the start, the copies of the kernel and of the mappings were still being made.
            SidebandKind::Switch { .. } if time < self.matched.time.start => return None,
            SidebandKind::Switch { out, other, is_preempted } => {
                SidebandKind::Switch { out, other: other.map(own), is_preempted }
            }
            SidebandKind::Task(event) => SidebandKind::Task(Box::new(match *event {
                TaskEvent::Woke { woken, name, in_interrupt } => {
                    TaskEvent::Woke { woken: self.vm.tid(woken, cpu), name, in_interrupt }
                }
                TaskEvent::Preempted { by, name } => TaskEvent::Preempted { by: self.vm.tid(by, cpu), name },
                TaskEvent::Crashed(_) | TaskEvent::Unknown => return None,
            })),
            SidebandKind::Lost { .. } | SidebandKind::Poke { .. } | SidebandKind::KernelSymbol { .. } => kind,
            SidebandKind::TraceStart(_)
            | SidebandKind::Aux(_)
            | SidebandKind::Tracepoint(_)
            | SidebandKind::Module { .. }
            | SidebandKind::Probe(_) => return None,
        };
        Some(Sideband { time, cpu: cpu.map(|cpu| self.vm.cpu(cpu)), thread: own(thread), kind })
    }
}

fn next_stored(reader: &mut Reader) -> Next {
    let mut round = Vec::new();
    while !matches!(round.last(), Some(Record::Round))
        && let Some(record) = reader.next()
    {
        round.push(record);
    }
    if round.is_empty() { Next::End } else { Next::Round(round) }
}

/// Each of the host's rounds gets the guests' records up to its own newest time.
pub struct Interleaved<'a> {
    host: Records<'a>,
    clock: Option<Conversion>,
    guests: Vec<GuestStream>,
    newest: Nanos,
    /// Whether the guests have yet to catch up with `newest`, before the host's records go on.
    is_catching_up: bool,
    /// Until the host's first record, the guests' rounds are the stream's.
    has_host_begun: bool,
    has_host_ended: bool,
    ready: VecDeque<Record>,
}

impl<'a> Interleaved<'a> {
    /// `start` is the time of the host's first record.
    pub fn new(setup: &Setup, host: Records<'a>, guests: Vec<GuestStream>, start: Nanos) -> Interleaved<'a> {
        Interleaved {
            clock: setup.conversion,
            host,
            guests,
            newest: start,
            is_catching_up: true,
            has_host_begun: false,
            has_host_ended: false,
            ready: VecDeque::new(),
        }
    }

    fn catch_up(&mut self) {
        self.is_catching_up = false;
        for guest in &mut self.guests {
            self.is_catching_up |= guest.advance(self.newest, self.has_host_begun, &mut self.ready);
        }
        let is_over = self.has_host_ended && !self.is_catching_up;
        self.ready.extend(self.guests.iter_mut().flat_map(|guest| guest.take_problems(is_over)).map(Record::Warning));
        if !self.is_catching_up || !self.has_host_begun {
            self.ready.push_back(Record::Round);
        }
    }

    fn read_host(&mut self) {
        self.has_host_begun = true;
        let record = self.host.next();
        let time = match &record {
            Some(Record::Sideband(sideband)) => Some(sideband.time),
            Some(Record::Trace(chunk)) => self.clock.and_then(|clock| clock.nanos(chunk.reference)),
            _ => None,
        };
        self.newest = self.newest.max(time.unwrap_or_default());
        self.has_host_ended = record.is_none();
        match record {
            None | Some(Record::Round) => self.is_catching_up = true,
            Some(record) => self.ready.push_back(record),
        }
    }
}

impl Iterator for Interleaved<'_> {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        while self.ready.is_empty() {
            match (self.is_catching_up, self.has_host_ended) {
                (true, _) => self.catch_up(),
                (false, false) => self.read_host(),
                (false, true) => return None,
            }
        }
        self.ready.pop_front()
    }
}
