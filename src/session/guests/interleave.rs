//! Puts guests' side-band into their host's stream, on the host's clock and with ids of their own.

use std::collections::{BTreeMap, VecDeque};

use super::matching::Matched;
use crate::pipeline::SidebandOrder;
use crate::pt::clock::Conversion;
use crate::recording::Reader;
use crate::stream::{Map, Record, Sideband, SidebandKind, TaskEvent, Vm, Whose};
use crate::units::{Cpu, Nanos, Thread};

pub struct GuestStream {
    reader: Reader,
    matched: Matched,
    vm: Vm,
    /// On the host's clock.
    order: SidebandOrder,
    /// Up to when `order` has all records.
    complete_until: Nanos,
    /// The latest switch on each CPU before the host's first record. A guest may have been recorded for hours by then.
    early_switches: BTreeMap<Option<Cpu>, Sideband>,
}

impl GuestStream {
    pub fn new(reader: Reader, matched: Matched, vm: Vm) -> GuestStream {
        let mut order = SidebandOrder::new(&reader.setup);
        // Nobody is known to run after the end.
        let ends = matched.runners.iter().map(|&(_, cpu)| Sideband {
            time: matched.time.end,
            cpu: Some(vm.cpu(cpu)),
            thread: vm.thread(Thread::UNKNOWN, None),
            kind: SidebandKind::Switch { out: true, other: None, is_preempted: false },
        });
        ends.for_each(|end| order.hold(end));
        GuestStream { reader, matched, vm, order, complete_until: Nanos(0), early_switches: BTreeMap::new() }
    }

    /// Reads one round, and adds its records up to `limit` to `out`. False if there are no more up to there.
    fn advance(&mut self, limit: Nanos, has_host_begun: bool, out: &mut VecDeque<Record>) -> bool {
        let is_behind = self.complete_until < limit;
        if is_behind {
            self.read_round(out);
        }
        for sideband in self.order.take_until(limit.min(self.complete_until)) {
            match sideband.kind {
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
        if !is_behind {
            out.extend(std::mem::take(&mut self.early_switches).into_values().map(Record::Sideband));
        }
        is_behind
    }

    fn read_round(&mut self, out: &mut VecDeque<Record>) {
        while let Some(record) = self.reader.next() {
            match record {
                Record::Kernel(Whose::Host, copy) => out.push_back(Record::Kernel(self.vm.kernel_pid().kernel(), copy)),
                Record::RuntimeCode(code) => {
                    let mapping = self.translate(Sideband::mapping(&code, code.since));
                    mapping.into_iter().for_each(|mapping| self.order.hold(mapping));
                }
                Record::Sideband(sideband) => self.translate(sideband).into_iter().for_each(|own| self.order.push(own)),
                Record::Round => return self.complete_until = self.order.end_round(),
                _ => {}
            }
        }
        self.complete_until = Nanos::NEVER;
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

/// Each of the host's rounds gets the guests' records up to its own newest time.
pub struct Interleaved {
    host: Reader,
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

impl Interleaved {
    /// `start` is the time of the host's first record.
    pub fn new(host: Reader, guests: Vec<GuestStream>, start: Nanos) -> Interleaved {
        Interleaved {
            clock: host.setup.conversion,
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

impl Iterator for Interleaved {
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
