//! Makes a stream from running code: by the processor's trace unit, or by single-stepping.

mod batches;
mod changes;
mod collector;
mod control;
mod drain;
mod embedded;
mod events;
mod files;
mod filter;
mod generated;
mod generated_region;
mod guest;
mod guest_clock;
mod hypervisors;
mod identities;
mod kernel;
mod kernel_trackers;
mod launch;
mod moved_text;
mod perf_map;
mod pool;
mod priority;
pub mod probe;
pub mod probes;
mod request;
mod ring;
mod roots;
mod scope;
mod software;
mod supervise;
pub mod synthesize;
mod sys;
mod target_files;
mod text_pages;
mod text_watch;
mod tracepoints;
mod vcpus;
mod vmx;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
pub use batches::Batch;
use batches::Batches;
use collector::Collector;
pub use control::{Command, Control};
use crossbeam::channel::bounded;
pub use drain::{CutStage, PassTime, Retained, Retainer, Target, Wanted};
pub use events::PerfEvents;
pub use files::MappedFiles;
pub use filter::NoSuchFilter;
pub use kernel::Survey;
use kernel::{KernelWatch, LateCopy};
use launch::Child;
pub use launch::{CannotRun, Streams};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use request::{IfBlind, Keep, Request};
pub use scope::Scope;
use software::Tracer;
pub use supervise::Ending;
use supervise::Supervisor;
pub use sys::{PerfEvent, duplicate_descriptor, ignore_hangup, is_hangup_ignored, read_tsc, this_thread};
pub use vcpus::present_vcpus;

use crate::host::Host;
use crate::privilege::{self, Grant};
use crate::stage::{self, queue};
use crate::stream::{Cpus, KernelCopy, Record, Setup, Sideband, SidebandKind, Whose};
use crate::units::{Pid, Thread};

/// The command has been forked and the broker started. From here on, this process has no privilege.
pub struct Unprivileged {
    pub request: Request,
    child: Option<Child>,
    tracer: Option<Tracer>,
    /// Why whole CPUs have to be traced in place of the target's threads, if they have.
    shortage: Option<String>,
}

impl Unprivileged {
    /// `outputs` are the directories in which recordings will be made.
    ///
    /// Must be called before the process has a second thread.
    pub fn begin(mut request: Request, outputs: Vec<PathBuf>) -> Result<Unprivileged> {
        request.scope.resolve()?;
        let streams = std::mem::take(&mut request.streams);
        let launch = || Child::hold(&request.command, request.run_as, streams);
        if request.no_aslr {
            launch::stop_randomising()?;
        }
        let child = (!request.command.is_empty()).then(launch).transpose()?;
        let command = child.as_ref().map(Child::pid);
        // After the fork, so that the command keeps the limit that it was meant to have.
        raise_descriptor_limit();
        priority::keep_right();
        let shortage = descriptor_shortage(&request);
        privilege::start_broker(Grant { command, outputs, by_cpu: shortage.is_some(), ..request.grant() })?;
        let tracer = command.filter(|_| request.software).map(Tracer::attach).transpose()?;
        privilege::give_up()?;
        request.roots = roots::of_target(&request.scope, command.filter(|_| request.run_as.is_none()));
        Ok(Unprivileged { request, child, tracer, shortage })
    }
}

/// Ready to trace. A launched command has yet to run.
pub struct Capture {
    pub setup: Setup,
    /// What the user should know of how the request was understood.
    pub notes: Vec<String>,
    request: Request,
    child: Option<Child>,
    /// `None` for single-stepping.
    events: Option<PerfEvents>,
    tracer: Option<Tracer>,
    survey: Option<Survey>,
    guest_kernels: Vec<Record>,
}

impl Capture {
    pub fn open(unprivileged: Unprivileged, guest_kernels: Vec<(Whose, Arc<KernelCopy>)>) -> Result<Capture> {
        let Unprivileged { mut request, child, tracer, shortage } = unprivileged;
        let mut notes = Vec::new();
        let (mut setup, events) = match request.software {
            true => (software::setup(request.describe_target()), None),
            false => open_events(&mut request, child.as_ref().map(Child::pid), shortage, &mut notes)
                .map(|(setup, events)| (setup, Some(events)))?,
        };
        setup.cpus = if matches!(request.scope, Scope::Cpus(Some(_))) { Cpus::Some } else { Cpus::All };
        setup.under = request.under.as_ref().map(|pattern| pattern.text.clone());
        let mut survey = (request.kernel && !request.copies_kernel_late()).then(Survey::take).transpose()?;
        if let Some(survey) = &mut survey {
            survey.expect(&request.command);
        }
        let guest_kernels = guest_kernels.into_iter().map(|(whose, copy)| Record::Kernel(whose, copy)).collect();
        Ok(Capture { setup, notes, request, child, events, tracer, survey, guest_kernels })
    }

    /// Starts tracing and lets the command run.
    pub fn start(self, control: Control, retainer: Option<Box<dyn Retainer>>) -> Result<Running> {
        let Capture { setup, request, child, events, tracer, survey, guest_kernels, .. } = self;
        let files = MappedFiles::new(request.roots.clone());
        let has_module_events = events.as_ref().is_some_and(|events| events.has_module_events);
        let tracepoints = events.as_ref().map(|events| events.tracepoints.clone()).unwrap_or_default();
        let kept_setup = setup.clone();
        let (sender, records) = queue::new();
        let batches = Batches::new(sender);
        let (ready, is_ready) = bounded(1);
        let pid = child.as_ref().map(Child::pid);
        let (copying, is_copying) = request.copies_kernel_late().then(|| bounded(0)).unzip();
        let work = move || {
            // The survey goes back once the kernel has been copied, to follow it from there.
            let survey = std::cell::RefCell::new(survey);
            let first = || starting_records(&request, guest_kernels, pid, survey.borrow().as_ref());
            let supervisor = || {
                let _ = ready.send(survey.take());
                Supervisor::new(control.clone(), request.duration, pid)
            };
            match events {
                Some(events) => {
                    let job = drain::Job {
                        setup,
                        request: &request,
                        child: pid,
                        control: &control,
                        batches: &batches,
                        retainer,
                        kernel_copying: is_copying,
                    };
                    drain::run(events, job, first, supervisor)
                }
                None => software::run(pid.context("--software needs a command")?, &request, &batches, supervisor),
            }
        };
        let thread = match tracer {
            Some(tracer) => tracer.run(work),
            None => stage::spawn("drain", work),
        };
        let mut running = Running { records, thread, collector: Collector::default() };
        let Ok(survey) = is_ready.recv() else {
            return Err(running.finish().expect_err("only a failure ends the thread before it is ready"));
        };
        running.collector = Collector::new(
            &kept_setup,
            tracepoints,
            survey.map(|survey| KernelWatch::new(survey, has_module_events)),
            files,
        );
        if let Some(copying) = copying {
            running.collector.wait_for(LateCopy::start(has_module_events, copying));
        }
        match child.map(Child::release) {
            Some(Err(error)) => running.finish().and(Err(error)),
            _ => Ok(running),
        }
    }
}

/// Each thread takes two descriptors for each CPU, and a third for the uprobes of a trigger. Says so if that is too many.
fn descriptor_shortage(request: &Request) -> Option<String> {
    const SPARE_DESCRIPTORS: usize = 256;
    let threads = match &request.scope {
        Scope::Processes(pids) => pids.iter().map(|&pid| synthesize::threads_of(pid).len()).sum(),
        Scope::Threads(tids) => tids.len(),
        Scope::Command | Scope::Cpus(_) => 0,
    };
    let per_cpu = if request.keep == Keep::Retained { 3 } else { 2 };
    let needed = threads * (per_cpu * Host::this_machine().present_cpus().map_or(1, |cpus| cpus.len()) + 1);
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(limit, _)| limit as usize);
    (threads > 1 && needed + SPARE_DESCRIPTORS.min(limit / 4) > limit).then(|| {
        let target = request.describe_target();
        format!("the {threads} threads of {target} would take {needed} descriptors, and the limit is {limit}")
    })
}

/// With a `shortage` of descriptors, whole CPUs are traced instead where we may.
fn open_events(
    request: &mut Request,
    child: Option<Pid>,
    shortage: Option<String>,
    notes: &mut Vec<String>,
) -> Result<(Setup, PerfEvents)> {
    if let Some(shortage) = shortage {
        let processes = request.demand().processes;
        let scope = std::mem::replace(&mut request.scope, Scope::Cpus(None));
        match PerfEvents::open(request, child, notes) {
            Ok(opened) => {
                request.ends_with = processes;
                request.roots.extend(roots::of_target(&request.scope, None));
                notes.push(format!("{shortage}; tracing whole CPUs instead, so other processes are in the trace too"));
                return Ok(opened);
            }
            Err(_) => request.scope = scope,
        }
    }
    PerfEvents::open(request, child, notes)
}

/// What was there before tracing began.
fn starting_records(
    request: &Request,
    guest_kernels: Vec<Record>,
    child: Option<Pid>,
    survey: Option<&Survey>,
) -> Result<Vec<Record>> {
    let mut records = guest_kernels;
    if let Some(survey) = survey {
        records.extend(survey.records(survey.copy()?));
        // In the kernel, a command is traced from shortly before it gets its name.
        if request.scope == Scope::Command
            && let Some(child) = child
            && let Some(program) = request.command.first()
        {
            records.push(Record::Sideband(name_before_exec(Thread::leader(child), Path::new(program))));
        }
    }
    records.extend(synthesize::existing(&request.scope).into_iter().map(Record::Sideband));
    Ok(records)
}

/// The name that `thread` will get when it execs `program`.
fn name_before_exec(thread: Thread, program: &Path) -> Sideband {
    /// The kernel's `TASK_COMM_LEN`, less the NUL.
    const MAX_NAME: usize = 15;
    let file_name = program.file_name().unwrap_or_default().as_encoded_bytes();
    let name = file_name.iter().copied().take(MAX_NAME).collect();
    Sideband::existing(thread, SidebandKind::Comm { thread, name, exec: false })
}

/// A capture under way.
pub struct Running {
    records: queue::Receiver<Batch>,
    thread: JoinHandle<Result<Ending>>,
    collector: Collector,
}

impl Running {
    /// Each round comes with the code that it needs. Ends when the capture does.
    pub fn batches(&mut self) -> impl Iterator<Item = Batch> {
        let Running { records, collector, .. } = self;
        let batches = std::iter::from_fn(|| Some((records.next()?, records.is_empty())));
        batches.map(Some).chain([None]).map(|batch| match batch {
            Some((Batch::Round(round), is_latest)) => Batch::Round(collector.process(round, is_latest)),
            Some((other, _)) => other,
            None => Batch::Round(collector.finish()),
        })
    }

    /// Waits for the end, and drops whatever records are left.
    pub fn finish(self) -> Result<Ending> {
        drop(self.records);
        stage::outcome(self.thread.join())
    }
}

/// Attaching takes two descriptors for each thread on each CPU, and each mapped file takes one.
pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}
