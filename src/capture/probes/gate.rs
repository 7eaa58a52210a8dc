//! Has the kernel pause the trace unit outside of one function's calls, with `aux_pause`.
//!
//! A breakpoint at the entry resumes it, and others after the calls pause it. Tracing too much is harmless, since the
//! decoder leaves out what is not under the function. So a call that ends in another way simply leaves it on.
//!
//! Pausing too soon loses flow. So there is no gate unless the target's files show that it cannot (`code/reentry.rs`).
//! A process that forks all the same, or maps further code, is not paused any more.
//!
//! Each thread has an event for each CPU, and each of those has its own state. So a migration resumes it too.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, bounded};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::attrs::{self, BREAKPOINTS};
use super::hold::{Held, Launched};
use crate::capture::control::Control;
use crate::capture::request::{Keep, Request};
use crate::capture::scope::Scope;
use crate::capture::sys::PerfEvent;
use crate::capture::{synthesize, target_files};
use crate::code::{Language, Object, Pattern, reentry_hazard};
use crate::stage;
use crate::stream::{Map, Sideband, SidebandKind};
use crate::units::{Address, Cpu, FileOffset, Pid, Thread, Tid};

const AUX_START_PAUSED: u32 = 1 << 0;
const AUX_PAUSE: u32 = 1 << 1;
const AUX_RESUME: u32 = 1 << 2;
/// Where a gate's breakpoints wait until their addresses are known.
const NOWHERE: Address = Address(0x1000);

/// The function that a gate is for.
#[derive(Debug)]
pub struct Gate {
    path: PathBuf,
    entry: FileOffset,
    /// Those of its direct callers that it cannot reach itself.
    return_sites: Vec<FileOffset>,
    reach: Vec<Range<FileOffset>>,
}

/// The members of one PT event's group. Threads inherit a group only as it is at their birth, so all are there at once.
#[derive(Debug)]
pub struct GateEvents {
    pub thread: Tid,
    migrations: PerfEvent,
    /// The first resumes, and the others pause.
    breakpoints: Vec<(perf_event_attr, PerfEvent)>,
}

impl GateEvents {
    /// The samples of the entry go to the rings of `owner`.
    pub fn open(
        leader: &PerfEvent,
        owner: &PerfEvent,
        thread: Tid,
        cpu: Cpu,
        inherits: bool,
    ) -> nix::Result<GateEvents> {
        let member = |mut attr: perf_event_attr, resumes: bool| {
            attr.set_inherit(inherits.into());
            attr.aux_action = if resumes { AUX_RESUME } else { AUX_PAUSE };
            PerfEvent::open_in_group(&attr, Some(thread), Some(cpu), Some(leader)).map(|event| (attr, event))
        };
        let config = abi::PERF_COUNT_SW_CPU_MIGRATIONS.into();
        let mut migrations = perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config, ..Default::default() };
        migrations.sample_period = 1;
        migrations.set_disabled(1);
        // This keeps the kernel from handing one thread's events, and so their state, to another at a switch.
        migrations.sample_type = (abi::PERF_SAMPLE_READ | abi::PERF_SAMPLE_TID).into();
        let migrations = member(migrations, true)?.1;
        let breakpoints = (0..BREAKPOINTS).map(|index| member(attrs::breakpoint(NOWHERE), index == 0));
        let breakpoints = breakpoints.collect::<nix::Result<Vec<_>>>()?;
        breakpoints[0].1.share_rings(owner)?;
        Ok(GateEvents { thread, migrations, breakpoints })
    }
}

/// The gate in one process.
struct Placed {
    pid: Pid,
    map: Map,
    /// The code that was mapped when the gate was set.
    paths: Vec<PathBuf>,
    pauses: Vec<Address>,
    events: Vec<GateEvents>,
}

impl Gate {
    /// The error says why there can be none.
    pub fn plan(request: &Request, pattern: &Pattern) -> Result<Gate, &'static str> {
        if request.kernel || matches!(request.scope, Scope::Cpus(_)) {
            return Err("a gate follows only the user code of threads");
        }
        if request.is_paused || request.has_remote || request.keep != Keep::Everything {
            return Err("tracing has to go on and off for other reasons too");
        }
        let objects = target_files::objects(request);
        let named = |object: &Arc<Object>| {
            let found = object.search(pattern).into_iter();
            let whole = found.filter(|(function, _)| !function.is_cold_part && !function.is_plt_stub());
            whole.map(|(function, range)| (Arc::clone(object), function, range.start)).collect::<Vec<_>>()
        };
        let (object, function, entry) = match objects.iter().flat_map(named).collect::<Vec<_>>() {
            found if found.len() > 1 => return Err("the name finds several functions"),
            mut found => found.pop().ok_or("the function is not in the target's program or libraries")?,
        };
        let switches_stacks = |object: &Arc<Object>| {
            ["swapcontext@plt", "jump_fcontext*"].iter().any(|&name| !object.search(&name.into()).is_empty())
        };
        if function.name.language == Language::Go {
            return Err("a goroutine can leave a call while it is open");
        }
        if objects.iter().any(switches_stacks) {
            return Err("the target uses swapcontext or Boost.Context, which can leave a call while it is open");
        }
        let home = objects.iter().position(|each| Arc::ptr_eq(each, &object)).unwrap_or_default();
        reentry_hazard(&objects, home, entry).map_or(Ok(()), Err)?;
        let image = object.image().map_err(|_| "the function's file cannot be read")?;
        let mut gate =
            Gate { path: object.path.to_path_buf(), entry, return_sites: Vec::new(), reach: image.reach(entry) };
        gate.return_sites = image.return_sites(entry).into_iter().filter(|&site| gate.may_pause_at(site)).collect();
        Ok(gate)
    }

    /// The PT event `attr`, starting paused.
    pub fn closed(mut attr: perf_event_attr) -> perf_event_attr {
        attr.aux_action = AUX_START_PAUSED;
        attr
    }

    /// Why there can be none, if its events fail to open with `errno`.
    pub fn refusal(errno: Errno) -> &'static str {
        match errno {
            Errno::EACCES | Errno::EPERM => "a gate needs root, or kernel.perf_event_paranoid at 1 or less",
            Errno::ENOSPC => "the target's breakpoints are in use",
            Errno::EMFILE | Errno::ENFILE => "a gate would take too many descriptors",
            _ => "this kernel or processor has no aux_pause",
        }
    }

    fn may_pause_at(&self, offset: FileOffset) -> bool {
        !self.reach.iter().any(|function| function.contains(&offset))
    }

    /// Sets the breakpoints, on the thread `pt-probe`. That then learns from the samples in `input` where calls return.
    /// It returns once they are set, or once a launched command may be let go.
    pub fn start(
        self,
        events: Vec<GateEvents>,
        child: Option<Launched>,
        control: Control,
        input: Receiver<Sideband>,
    ) -> JoinHandle<()> {
        let (ready, is_ready) = bounded::<()>(0);
        let thread = stage::spawn("probe", move || {
            let placed = match child {
                None => self.place(events, true).inspect(move |_| drop(ready)),
                Some(Launched { pid, is_set_id }) => {
                    let held = Held::seize(is_set_id);
                    control.set_held(held.is_some());
                    drop(ready);
                    let placed = held.and_then(|held| self.place_in_command(&held, events).zip(Some(held)));
                    let placed = placed.map(|(placed, held)| release(held, pid, placed));
                    control.set_held(false);
                    placed
                }
            };
            match placed {
                Some(placed) => self.learn(placed, &input),
                None => control.fail("the gate of --under could not be set; give --no-gate"),
            }
        });
        let _ = is_ready.recv();
        thread
    }

    fn place_in_command(&self, held: &Held, events: Vec<GateEvents>) -> Option<Vec<Placed>> {
        if held.run_until_mapped() { self.place(events, false) } else { Some(Vec::new()) }
    }

    fn place(&self, events: Vec<GateEvents>, follows_migrations: bool) -> Option<Vec<Placed>> {
        let mut all = Vec::<Placed>::new();
        for events in events {
            let Some(pid) = synthesize::process_of(events.thread) else { continue };
            if all.last().is_none_or(|last| last.pid != pid) {
                let maps = synthesize::executable_maps(Thread { pid, tid: events.thread });
                let paths = maps.iter().map(|map| map.path.clone()).collect();
                let has_entry =
                    |map: &Map| map.path == self.path && self.entry.0.wrapping_sub(map.offset.0) < map.length;
                let Some(map) = maps.into_iter().find(has_entry) else { continue };
                all.push(Placed { pid, map, paths, pauses: Vec::new(), events: Vec::new() });
            }
            all.last_mut()?.events.push(events);
        }
        for placed in &mut all {
            if follows_migrations {
                placed.events.iter().try_for_each(|events| events.migrations.enable()).ok()?;
            }
            // With more callers than breakpoints, those that do call are learned.
            for &site in self.return_sites.iter().filter(|_| self.return_sites.len() < BREAKPOINTS) {
                placed.pause_at(placed.address(site));
            }
            placed.set(0, placed.address(self.entry)).ok()?;
        }
        Some(all).filter(|all| !all.is_empty())
    }

    fn learn(&self, mut placed: Vec<Placed>, input: &Receiver<Sideband>) {
        for Sideband { thread, kind, .. } in input {
            let Some(placed) = placed.iter_mut().find(|each| each.pid == thread.pid) else { continue };
            match kind {
                SidebandKind::Probe(sample) => {
                    let into_map = sample.top_of_stack.wrapping_sub(placed.map.start.0);
                    if into_map >= placed.map.length || self.may_pause_at(FileOffset(placed.map.offset.0 + into_map)) {
                        placed.pause_at(Address(sample.top_of_stack));
                    }
                }
                SidebandKind::Fork { child, parent, existing: false } if child.pid != parent.pid => {
                    placed.stop_pausing()
                }
                SidebandKind::Map(map) if !placed.paths.contains(&map.path) => placed.stop_pausing(),
                _ => {}
            }
        }
    }
}

/// Waking the command may migrate it, which is no reason to trace it. So migrations count only once it has run.
fn release(held: Held, pid: Pid, placed: Vec<Placed>) -> Vec<Placed> {
    const LONGEST_WAIT: Duration = Duration::from_millis(20);
    let turns = || std::fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?.rsplit(' ').next().map(String::from);
    let (before, start) = (turns(), Instant::now());
    drop(held);
    while before.is_some() && turns() == before && start.elapsed() < LONGEST_WAIT {
        std::thread::yield_now();
    }
    for events in placed.iter().flat_map(|placed| &placed.events) {
        let _ = events.migrations.enable();
    }
    placed
}

impl Placed {
    fn address(&self, offset: FileOffset) -> Address {
        self.map.start.plus(offset.0.wrapping_sub(self.map.offset.0))
    }

    /// Does nothing once the breakpoints are used up.
    fn pause_at(&mut self, address: Address) {
        if self.pauses.len() + 1 < BREAKPOINTS && !self.pauses.contains(&address) {
            self.pauses.push(address);
            let _ = self.set(self.pauses.len(), address);
        }
    }

    /// From the function's next call on, each thread is traced throughout.
    fn stop_pausing(&mut self) {
        self.pauses.resize(BREAKPOINTS, NOWHERE);
        for (_, breakpoint) in self.events.iter().flat_map(|events| &events.breakpoints[1..]) {
            let _ = breakpoint.disable();
        }
    }

    fn set(&self, index: usize, address: Address) -> nix::Result<()> {
        self.events.iter().try_for_each(|events| {
            let (mut attr, event) = (events.breakpoints[index].0, &events.breakpoints[index].1);
            attr.bp_addr = address.0;
            attr.set_disabled(0);
            event.modify(&attr)
        })
    }
}
