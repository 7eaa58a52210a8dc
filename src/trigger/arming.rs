//! Finds the named functions as their code is mapped, and sets probes on them in each traced thread.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, Sender, bounded};
use nix::errno::Errno;
use perf_event_open_sys::bindings::perf_event_attr;
use rustc_hash::FxHashMap;

use super::budget::{self, FEW_BREAKPOINTS, MAX_EVENTS, ThreadEvents};
use super::cost;
use super::news::{Method, News, Unwatched};
use super::plan::{Plan, Site};
use crate::capture::probes::attrs::{self, BREAKPOINTS};
use crate::capture::probes::{Held, Launched, Tracefs};
use crate::capture::{Command, Control, MappedFiles, PerfEvent, Scope, read_tsc, synthesize};
use crate::code::{Library, Object, Pattern, Space, kernel};
use crate::privilege::{self, Probe};
use crate::stage;
use crate::stream::{BuildId, Code, Content, Map, Record, Setup, Sideband, SidebandKind, Whose};
use crate::units::{Cpu, FileOffset, Nanos, Pid, Thread, Tid};

/// Each object that is kept to explain a name holds a descriptor or two.
const MAX_OBJECTS: usize = 256;

/// What `waiting` needs to know, on the drain's thread, to pair the samples.
#[derive(Debug)]
pub enum Update {
    /// By the ids of their events.
    Sites(Vec<(u64, Arc<EventSites>)>),
    Closed(Vec<u64>),
    /// Probes have been set by this time. If that `is_late`, calls may be under way that they have not seen begin.
    Armed {
        since: Nanos,
        is_late: bool,
    },
    Unwatched(Unwatched),
    /// What one probe adds to a call.
    Cost(Nanos),
}

/// What the samples of an event mean.
#[derive(Debug)]
pub struct EventSites {
    /// By the number that a sample carries.
    pub sites: Vec<Site>,
    /// By then the events of all threads and CPUs were on. A call that began earlier could end unseen.
    pub since: Nanos,
    /// For a breakpoint, which stays at its address whatever comes there: the mapping that it is meant for.
    pub map: Option<Map>,
}

/// What the thread starts with.
pub struct Arming {
    pub pattern: Pattern,
    pub setup: Setup,
    pub scope: Scope,
    /// The events whose rings take the samples.
    pub owners: Vec<(Cpu, PerfEvent)>,
    pub child: Option<Launched>,
    pub files: MappedFiles,
    pub control: Control,
    pub news: Sender<News>,
    /// Whether to let tracing begin once the code that is there has its probes.
    pub enables_tracing: bool,
}

/// The probes in one mapping.
struct Probes {
    map: Map,
    file: BuildId,
    events: Vec<(u64, PerfEvent)>,
    /// How many of each thread's breakpoints they take.
    breakpoints: usize,
}

/// What has become of a mapping.
enum Outcome {
    /// It has nothing to probe, or has its probes already.
    NothingNew,
    /// Its process ended first.
    TooLate,
    Armed(Method, Option<ThreadEvents>),
}

struct Armer {
    given: Arming,
    updates: Sender<Update>,
    library: Library,
    plans: FxHashMap<BuildId, Result<Arc<Plan>, String>>,
    /// `None` once the name has been explained.
    objects: Option<Vec<Arc<Object>>>,
    /// Probes on whole CPUs and in the kernel go under pid 0.
    programs: FxHashMap<Pid, Vec<Probes>>,
    /// Those of programs that have ended, whose children may have inherited them.
    orphans: Vec<Probes>,
    /// By the object and the offsets of their probes.
    tracepoints: FxHashMap<(BuildId, Vec<FileOffset>), u64>,
    costs: Vec<(Method, Option<(Nanos, PerfEvent)>)>,
    /// The objects that the user has been told of.
    told: BTreeSet<BuildId>,
    is_armed: bool,
    /// If a function is refused before probes have taken over, all of them are decoded.
    has_given_up: bool,
    /// Whether the target runs by now, so that code can run before it has its probes.
    is_late: bool,
    /// News waits here until tracing is on, since a script may act on it.
    early_news: Vec<News>,
    /// It comes last, so that it is dropped after the events.
    tracefs: Option<Tracefs>,
}

impl Arming {
    /// `first` are the records of what exists already. It returns once a launched command may be let go.
    /// The probes are removed when `input` ends.
    pub fn start(self, first: Vec<Record>, input: Receiver<Sideband>, updates: Sender<Update>) -> JoinHandle<()> {
        let (seized, is_seized) = bounded::<()>(0);
        let thread = stage::spawn("probe", move || {
            let held = self.child.and_then(|child| Held::seize(child.is_set_id));
            self.control.set_held(held.is_some());
            drop(seized);
            Armer::new(self, updates).run(&first, held, &input);
        });
        let _ = is_seized.recv();
        thread
    }
}

fn is_ours(pid: Pid) -> bool {
    pid.0 == std::process::id() || Some(pid) == privilege::broker_pid()
}

impl Probes {
    fn announce_end(&self, updates: &Sender<Update>) {
        let _ = updates.send(Update::Closed(self.events.iter().map(|&(id, _)| id).collect()));
    }
}

impl Armer {
    fn new(given: Arming, updates: Sender<Update>) -> Armer {
        Armer {
            given,
            updates,
            library: Library::default(),
            plans: FxHashMap::default(),
            objects: Some(Vec::new()),
            programs: FxHashMap::default(),
            orphans: Vec::new(),
            tracepoints: FxHashMap::default(),
            costs: Vec::new(),
            told: BTreeSet::new(),
            is_armed: false,
            has_given_up: false,
            is_late: false,
            early_news: Vec::new(),
            tracefs: None,
        }
    }

    fn run(&mut self, first: &[Record], held: Option<Held>, input: &Receiver<Sideband>) {
        for record in first {
            match record {
                Record::Sideband(sideband) => self.observe(sideband),
                Record::Kernel(Whose::Host, copy) => {
                    kernel::load(copy, Whose::Host).iter().for_each(|map| self.look(map))
                }
                _ => {}
            }
        }
        let child = self.given.child.map(|child| child.pid);
        let mut looked_until = None;
        if let Some(pid) = child.filter(|_| held.as_ref().is_some_and(Held::run_until_mapped)) {
            synthesize::executable_maps(Thread::leader(pid)).iter().for_each(|map| self.look(map));
            looked_until = Some((pid, self.now()));
        }
        if self.has_given_up {
            self.programs.clear();
            self.early_news.retain(|news| matches!(news, News::Refused { .. }));
        } else if self.is_armed {
            let _ = self.updates.send(Update::Armed { since: self.now(), is_late: false });
        }
        if let Some(held) = held {
            drop(held);
            self.given.control.set_held(false);
        }
        if self.given.enables_tracing {
            self.given.control.ask(Command::Enable);
        }
        let objects = self.objects.take().filter(|_| self.told.is_empty());
        if let Some(objects) = objects.filter(|objects| !objects.is_empty() || self.given.child.is_none()) {
            self.tell(News::NoMatch(objects));
        }
        self.is_late = true;
        std::mem::take(&mut self.early_news).into_iter().for_each(|news| self.tell(news));
        for sideband in input {
            if looked_until.is_none_or(|(pid, until)| sideband.thread.pid != pid || sideband.time > until) {
                self.observe(&sideband);
            }
        }
    }

    fn observe(&mut self, sideband: &Sideband) {
        let thread = match sideband.kind {
            SidebandKind::Map(ref map) if !is_ours(map.thread.pid) => {
                // Nothing announces that a library is unloaded, and its breakpoints would stay in what replaces it.
                let all = self.programs.get_mut(&map.thread.pid).into_iter();
                let replaced: Vec<_> =
                    all.flat_map(|all| all.extract_if(.., |probes| map.replaces(&probes.map))).collect();
                replaced.iter().for_each(|probes| probes.announce_end(&self.updates));
                drop(replaced);
                return self.look(map);
            }
            SidebandKind::Comm { thread, exec: true, .. } => thread,
            SidebandKind::Exit(thread) if synthesize::has_exited(thread.pid) => thread,
            _ => return,
        };
        self.orphans.extend(self.programs.remove(&thread.pid).into_iter().flatten());
        for over in self.orphans.extract_if(.., |probes| probes.events.iter().all(|(_, event)| event.has_hung_up())) {
            over.announce_end(&self.updates);
        }
    }

    fn look(&mut self, map: &Map) {
        let in_kernel = map.start.is_kernel();
        if self.has_given_up || !(in_kernel || map.is_file()) {
            return;
        }
        let Ok(code) = (if in_kernel { map.code.clone() } else { self.given.files.code(map) }) else { return };
        let plan = self.plans.entry(code.id).or_insert_with(|| {
            let object = self.library.object(&code);
            drop(self.library.take_new());
            let plan = Plan::of(&object, &self.given.pattern, if in_kernel { Space::Kernel } else { Space::User });
            self.objects
                .iter_mut()
                .filter(|objects| objects.len() < MAX_OBJECTS)
                .for_each(|all| all.push(object.clone()));
            plan.map(|plan| Arc::new(plan.filled(budget::breakpoints_on(self.given.owners.len()))))
        });
        let outcome = plan.clone().and_then(|plan| Ok((self.arm(map, &plan, &code)?, plan)));
        // Until the first probes are set, the decoders watch.
        let is_unwatched = self.is_late && self.is_armed;
        if is_unwatched && matches!(outcome, Ok((Outcome::TooLate | Outcome::Armed(..), _))) {
            let _ = self.updates.send(Update::Unwatched(Unwatched::BeforeProbes));
        }
        let news = match outcome {
            Ok((Outcome::NothingNew | Outcome::TooLate, _)) => return,
            Ok((Outcome::Armed(method, events), plan)) => {
                self.is_armed = true;
                if self.is_late {
                    let _ = self.updates.send(Update::Armed { since: self.now(), is_late: true });
                }
                let cost = self.cost(method);
                let _ = self.updates.send(Update::Cost(cost.unwrap_or_default()));
                News::Armed {
                    functions: plan.functions().cloned().collect(),
                    method,
                    sites: plan.sites.len(),
                    cost,
                    events,
                }
            }
            Err(reason) => {
                self.has_given_up = !is_unwatched;
                if is_unwatched {
                    let _ = self.updates.send(Update::Unwatched(Unwatched::Refused));
                }
                News::Refused { reason, is_decoded: self.has_given_up }
            }
        };
        if self.told.insert(code.id) {
            self.tell(news);
        }
    }

    fn now(&self) -> Nanos {
        self.given.setup.nanos(read_tsc()).unwrap_or_default()
    }

    fn tell(&mut self, news: News) {
        if self.is_late {
            let _ = self.given.news.send(news);
        } else {
            self.early_news.push(news);
        }
    }

    fn cost(&mut self, method: Method) -> Option<Nanos> {
        if self.costs.iter().all(|&(measured, _)| measured != method) {
            self.costs.push((method, cost::measure(method, self.tracefs.as_ref())));
        }
        self.costs.iter().find(|&&(measured, _)| measured == method)?.1.as_ref().map(|&(cost, _)| cost)
    }

    /// The error says why `map` can have no probes.
    fn arm(&mut self, map: &Map, plan: &Plan, code: &Code) -> Result<Outcome, String> {
        let in_kernel = map.start.is_kernel();
        let is_cpu_wide = matches!(self.given.scope, Scope::Cpus(_));
        let sites: Vec<_> = plan.sites.range(map.offset..FileOffset(map.offset.0.saturating_add(map.length))).collect();
        let owner = if in_kernel || is_cpu_wide { Pid(0) } else { map.thread.pid };
        let earlier = self.programs.get(&owner).map_or(&[][..], Vec::as_slice);
        // A uprobe is in the file, wherever that is mapped.
        let covers = |probes: &Probes| match probes.breakpoints == 0 && !in_kernel {
            true => probes.file == code.id,
            false => probes.file == code.id && probes.map.file_start() == map.file_start(),
        };
        if sites.is_empty() || earlier.iter().any(covers) {
            return Ok(Outcome::NothingNew);
        }
        let cpus = self.given.owners.len();
        let taken: usize = earlier.iter().map(|probes| probes.breakpoints).sum();
        let earlier_events: usize = earlier.iter().map(|probes| probes.breakpoints.max(1)).sum();
        let count = sites.len();
        let obstacle = match () {
            () if in_kernel => Some(String::new()),
            () if is_cpu_wide => Some("breakpoints cannot follow whole CPUs; ".into()),
            () if taken + count > BREAKPOINTS => {
                Some(format!("it takes {count} probes, and a thread has {BREAKPOINTS} breakpoints; "))
            }
            () if earlier_events + count > budget::breakpoints_on(cpus) => {
                Some(format!("on {cpus} CPUs, {count} breakpoints would give each thread over {MAX_EVENTS} events; "))
            }
            () => None,
        };
        let tracepoint = if in_kernel { Method::Kprobes } else { Method::Uprobes };
        let methods: &[Method] = match obstacle {
            Some(_) => &[tracepoint],
            None if self.threads(owner).len() * cpus * count > FEW_BREAKPOINTS => &[tracepoint, Method::Breakpoints],
            None => &[Method::Breakpoints, tracepoint],
        };
        let mut refusals = Vec::new();
        for &method in methods {
            let breakpoints = if method == Method::Breakpoints { count } else { 0 };
            match self.open(method, owner, (map, code), &sites) {
                Ok(events) if events.is_empty() => return Ok(Outcome::TooLate),
                Ok(events) => {
                    let probes = Probes { map: map.clone(), file: code.id, events, breakpoints };
                    self.programs.entry(owner).or_default().push(probes);
                    let of_thread = ThreadEvents::on(cpus, earlier_events + breakpoints.max(1));
                    return Ok(Outcome::Armed(method, (!is_cpu_wide).then_some(of_thread)));
                }
                Err(error) if method == Method::Uprobes && error.kind() == io::ErrorKind::PermissionDenied => {
                    refusals.push("uprobes need root".into())
                }
                Err(error) => refusals.push(format!("{}s were refused ({error})", method.noun())),
            }
        }
        Err(obstacle.unwrap_or_default() + &refusals.join("; "))
    }

    /// Sets probes at the `sites` of a mapping. Each breakpoint is an event, and all uprobes or kprobes share one.
    fn open(
        &mut self,
        method: Method,
        owner: Pid,
        (map, code): (&Map, &Code),
        sites: &[(&FileOffset, &Site)],
    ) -> io::Result<Vec<(u64, PerfEvent)>> {
        let address = |offset: FileOffset| map.start.plus(offset.0 - map.offset.0);
        if method == Method::Breakpoints {
            let event = |&(&offset, site): &(_, &Site)| (attrs::breakpoint(address(offset)), vec![site.clone()]);
            return Ok(self.attach(owner, sites.iter().map(event).collect(), Some(map))?);
        }
        let (offsets, sites): (Vec<_>, Vec<_>) = sites.iter().map(|&(&offset, site)| (offset, site.clone())).unzip();
        let id = match self.tracepoints.entry((code.id, offsets)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let tracefs = self.tracefs.take().map_or_else(Tracefs::open, Ok)?;
                let (tracefs, offsets) = (self.tracefs.insert(tracefs), new.key().1.iter().copied());
                let id = if let Content::Memory(_) = code.content {
                    tracefs.define(offsets.map(address).map(Probe::Kernel), None)?
                } else {
                    let found = self.given.files.peek(map).ok_or(io::ErrorKind::NotFound)?;
                    tracefs.define(offsets.map(Probe::User), Some(found.opened.original()))?
                };
                *new.insert(id)
            }
        };
        Ok(self.attach(owner, vec![(attrs::tracepoint(id, method == Method::Kprobes), sites)], None)?)
    }

    /// The traced threads of `process`, or of all processes for pid 0. `None` stands for a whole CPU.
    fn threads(&self, process: Pid) -> Vec<Option<Tid>> {
        let tids = match &self.given.scope {
            Scope::Cpus(_) => return vec![None],
            Scope::Threads(tids) => tids
                .iter()
                .copied()
                .filter(|&tid| process == Pid(0) || synthesize::process_of(tid) == Some(process))
                .collect(),
            _ if process != Pid(0) => synthesize::threads_of(process),
            Scope::Processes(pids) => pids.iter().flat_map(|&pid| synthesize::threads_of(pid)).collect(),
            Scope::Command => Vec::from_iter(self.given.child.map(|child| Tid(child.pid.0))),
        };
        tids.into_iter().map(Some).collect()
    }

    /// Opens all probes or none, and gives each with its id. There are none if `owner` has gone.
    fn attach(
        &self,
        owner: Pid,
        attrs: Vec<(perf_event_attr, Vec<Site>)>,
        map: Option<&Map>,
    ) -> nix::Result<Vec<(u64, PerfEvent)>> {
        const MAX_PASSES: usize = 4;
        let inherits = matches!(self.given.scope, Scope::Command | Scope::Processes(_));
        let mut seen = BTreeSet::new();
        let mut opened = Vec::new();
        for pass in 0..MAX_PASSES {
            for thread in self.threads(owner).into_iter().filter(|&thread| seen.insert(thread)) {
                for ((cpu, rings), (index, &(mut attr, _))) in
                    self.given.owners.iter().flat_map(|owner| attrs.iter().enumerate().map(move |probe| (owner, probe)))
                {
                    attr.set_inherit(inherits.into());
                    let event = match thread.filter(|_| owner != Pid(0)) {
                        Some(thread) => attrs::open_for_program(attr, thread, *cpu),
                        None => PerfEvent::open(&attr, thread, Some(*cpu)),
                    };
                    match event {
                        Err(Errno::ESRCH) => {}
                        // A thread that was born meanwhile has inherited them.
                        Err(Errno::ENOSPC) if pass > 0 => {}
                        event => {
                            let event = event?;
                            event.share_rings(rings)?;
                            opened.push((event.id()?, event, index));
                        }
                    }
                }
            }
        }
        opened.iter().try_for_each(|(_, event, _)| event.enable())?;
        let since = self.now();
        let sites = Vec::from_iter(
            attrs.into_iter().map(|(_, sites)| Arc::new(EventSites { sites, since, map: map.cloned() })),
        );
        let by_id = opened.iter().map(|&(id, _, index)| (id, Arc::clone(&sites[index])));
        let _ = self.updates.send(Update::Sites(by_id.collect()));
        Ok(opened.into_iter().map(|(id, event, _)| (id, event)).collect())
    }
}
