//! Starts the thread `pt-probe` for a gate, and passes it the records that concern the gate.

use std::thread::JoinHandle;

use crossbeam::channel::{Sender, unbounded};

use super::gate::{Gate, GateEvents};
use super::hold::Launched;
use crate::capture::control::Control;
use crate::stage;
use crate::stream::{Gap, Record, Sideband, SidebandKind};

pub struct GateThread {
    /// The thread removes its breakpoints once this is gone.
    records: Sender<Sideband>,
    thread: JoinHandle<()>,
    /// How many execs the gate is prepared for, until there has been one more.
    execs_left: Option<u8>,
}

impl GateThread {
    /// Returns once a launched command may be let go.
    pub fn start(gate: Gate, events: Vec<GateEvents>, child: Option<Launched>, control: &Control) -> GateThread {
        let (records, input) = unbounded();
        let execs_left = Some(child.is_some().into());
        GateThread { records, thread: gate.start(events, child, control.clone(), input), execs_left }
    }

    /// Takes the gate's samples out of `round`.
    pub fn observe(&mut self, round: &mut Vec<Record>) {
        let mut gap = None;
        round.retain(|record| {
            let Record::Sideband(sideband) = record else { return true };
            if let SidebandKind::Comm { thread, ref name, exec: true } = sideband.kind
                && let Some(left) = self.execs_left
            {
                self.execs_left = left.checked_sub(1);
                gap = (left == 0).then(|| Gap::exec_behind_gate(thread.pid, name).during(Some(sideband.time), None));
            }
            let is_sample = matches!(sideband.kind, SidebandKind::Probe(_));
            if is_sample || matches!(sideband.kind, SidebandKind::Fork { .. } | SidebandKind::Map(_)) {
                let _ = self.records.send(sideband.clone());
            }
            !is_sample
        });
        round.splice(..0, gap.map(Record::Gap));
    }

    /// Waits until the breakpoints are removed, unless the thread still holds the command, which may never end.
    pub fn finish(self, control: &Control) {
        drop(self.records);
        if !control.is_held() {
            stage::outcome(self.thread.join());
        }
    }
}
