//! Starts the thread `pt-probe`, for a trigger or for a gate, and passes it the side-band that it needs.

use std::thread::JoinHandle;

use anyhow::{Context, Result};
use crossbeam::channel::{Receiver, Sender, unbounded};

use super::arming::{Arming, Update};
use super::hold::Launched;
use crate::capture::control::Control;
use crate::capture::events::PerfEvents;
use crate::capture::files::MappedFiles;
use crate::capture::request::Request;
use crate::capture::scope::Scope;
use crate::capture::target_files;
use crate::stage;
use crate::stream::{Record, Setup, Sideband, SidebandKind, Warning};
use crate::units::Pid;

pub struct Helper {
    /// The thread removes its probes once this is gone.
    sidebands: Option<Sender<Sideband>>,
    thread: JoinHandle<()>,
    /// For a gate: how many execs it is prepared for, until there has been one more.
    execs_left: Option<u8>,
}

impl Helper {
    /// Returns once a launched command may be let go. `first` are the records of what exists already.
    pub fn start(
        events: &mut PerfEvents,
        request: &Request,
        setup: &Setup,
        child: Option<Pid>,
        control: &Control,
        first: &[Record],
    ) -> Result<(Option<Helper>, Option<Receiver<Update>>)> {
        let child = child.map(|pid| Launched { pid, is_set_id: target_files::is_program_set_id(request) });
        let (sidebands, input) = unbounded();
        let sidebands = Some(sidebands);
        if let Some(gate) = events.gate.take() {
            let execs_left = Some(child.is_some().into());
            let thread = gate.start(std::mem::take(&mut events.gate_events), child, control.clone(), input);
            return Ok((Some(Helper { sidebands, thread, execs_left }), None));
        }
        let Some(trigger) = &request.trigger else { return Ok((None, None)) };
        let traced = events.cpus.iter().filter_map(|cpu| Some((cpu.cpu, &cpu.traces.first()?.1)));
        let owners = traced.map(|(cpu, owner)| Ok((cpu, owner.try_clone()?))).collect::<std::io::Result<_>>();
        let arming = Arming {
            pattern: trigger.condition.function.clone(),
            setup: setup.clone(),
            scope: request.scope.clone(),
            owners: owners.context("cannot get the descriptors that probes need; raise `ulimit -n`")?,
            child,
            files: MappedFiles::new(request.roots.clone()),
            control: control.clone(),
            news: trigger.news.clone(),
            enables_tracing: request.scope != Scope::Command && !request.is_paused,
        };
        let (thread, updates) = arming.start(first.to_vec(), input);
        Ok((Some(Helper { sidebands, thread, execs_left: None }), Some(updates)))
    }

    /// Takes the samples of a gate out of `round`.
    pub fn observe(&mut self, round: &mut Vec<Record>) {
        use SidebandKind::{Comm, Exit, Map, Probe};
        let mut warning = None;
        round.retain(|record| {
            let Record::Sideband(sideband) = record else { return true };
            if let Comm { thread, ref name, exec: true } = sideband.kind
                && let Some(left) = self.execs_left
            {
                self.execs_left = left.checked_sub(1);
                warning = (left == 0).then(|| Warning::exec_behind_gate(thread.pid, name));
            }
            if let (Some(sender), Map(_) | Comm { exec: true, .. } | Exit(_) | Probe(_)) =
                (&self.sidebands, &sideband.kind)
            {
                let _ = sender.send(sideband.clone());
            }
            !matches!(sideband.kind, Probe(_))
        });
        round.splice(..0, warning.map(Record::Warning));
    }

    pub fn dismiss(&mut self) {
        self.sidebands = None;
    }

    /// Waits until the probes are removed. A thread that still holds the command waits for that, which may not end.
    pub fn finish(mut self, control: &Control) {
        self.dismiss();
        if !control.is_held() {
            stage::outcome(self.thread.join());
        }
    }
}
