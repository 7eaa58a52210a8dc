//! A worker that has been taken over gets nothing beyond its grant. These refusals come before the kernel is asked, so
//! they hold for any user.

use std::process::{Child, Command};

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::*;
use crate::privilege::request::{Access, OutputChange, Tracepoint};
use crate::privilege::sys::RingSizes;
use crate::units::{Address, Cpu, FileOffset};

const PT: u32 = 4711;

struct Sleeper(Child);

impl Sleeper {
    fn start() -> Sleeper {
        Sleeper(Command::new("sleep").arg("600").spawn().unwrap())
    }

    fn tid(&self) -> Tid {
        Tid(self.0.id())
    }

    fn as_target(&self) -> Grant {
        Grant { target: Target::Processes(vec![Pid(self.0.id())]), pmu: Some(PT), ..Grant::default() }
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn attr(type_: u32, config: u32, change: impl FnOnce(&mut perf_event_attr)) -> perf_event_attr {
    let mut attr = perf_event_attr { type_, config: config.into(), ..Default::default() };
    attr.set_exclude_kernel(1);
    change(&mut attr);
    attr
}

#[track_caller]
fn assert_refused(broker: &mut Broker, request: &Request) {
    let file = File::open("/dev/null").unwrap();
    let errno = broker.serve(request, Some(file.as_fd())).err().and_then(|error| error.raw_os_error());
    assert_eq!(errno, Some(libc::EPERM), "{request:?}");
}

#[test]
fn tracing_one_process_grants_nothing_of_another_or_of_the_kernel() {
    let (target, other) = (Sleeper::start(), Sleeper::start());
    let mut broker = Broker::new(Grant { by_cpu: true, ..target.as_target() });
    assert!(broker.serve(&Request::OpenInProc(target.tid(), ProcEntry::Memory), None).is_ok());
    assert!(broker.serve(&Request::TakeRoot(Some(target.tid())), None).is_ok());
    let refused = [
        Request::OpenInProc(other.tid(), ProcEntry::Memory),
        Request::OpenInProc(other.tid(), ProcEntry::WorkingDirectory),
        Request::TakeRoot(Some(other.tid())),
        Request::TakeRoot(None),
        Request::MapRings(RingSizes { data: 4096, aux: None, overwrites: false }),
        Request::DefineProbe { probe: Probe::User(FileOffset(0)), site: 0 },
        Request::StartProbeRemover,
        Request::OpenKernelFile(KernelFile::Kcore),
        Request::OpenKernelFile(KernelFile::Format(Tracepoint::Switch)),
        Request::ReadKernelDirectories(KernelDirectories::Vcpus),
        Request::HoldCommand,
        Request::TerminateCommand,
        Request::SetAffinity(target.tid(), vec![0]),
        Request::OpenInput { path: "/etc/passwd".into(), access: Access::Read },
        Request::ChangeOutput(OutputChange::CreateFile("/nowhere/file".into())),
    ];
    refused.iter().for_each(|request| assert_refused(&mut broker, request));

    let mut broker = Broker::new(Grant { probes: true, ..target.as_target() });
    assert_refused(&mut broker, &Request::DefineProbe { probe: Probe::Kernel(Address(u64::MAX)), site: 0 });
    let mut broker = Broker::new(Grant { kernel: true, ..target.as_target() });
    assert_refused(&mut broker, &Request::ReadKernelDirectories(KernelDirectories::ModuleSections("../..".into())));
}

#[test]
fn an_event_must_be_of_a_kind_and_on_a_target_that_was_named() {
    let (target, other) = (Sleeper::start(), Sleeper::start());
    let (trace, cpu) = (attr(PT, 0, |_| {}), Some(Cpu(0)));
    let guard = Guard::new(target.as_target());
    assert!(guard.admit_event(&trace, Some(target.tid()), cpu).is_ok());
    assert!(
        guard.admit_event(&trace, Some(other.tid()), cpu).is_err() && guard.admit_event(&trace, None, cpu).is_err()
    );
    let refused = [
        attr(PT, 0, |attr| attr.set_exclude_kernel(0)),
        attr(PT, 0, |attr| attr.set_sigtrap(1)),
        attr(PT, 0, |attr| attr.sample_type = abi::PERF_SAMPLE_CALLCHAIN.into()),
        attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK, |_| {}),
        attr(abi::PERF_TYPE_BREAKPOINT, 0, |_| {}),
        attr(abi::PERF_TYPE_TRACEPOINT, 1, |_| {}),
    ];
    for (index, attr) in refused.iter().enumerate() {
        assert!(guard.admit_event(attr, Some(target.tid()), cpu).is_err(), "{index}");
    }

    let guard = Guard::new(Grant { target: Target::Cpus(Some(vec![Cpu(0)])), pmu: Some(PT), ..Grant::default() });
    assert!(guard.admit_event(&trace, None, cpu).is_ok() && guard.admit_event(&trace, None, Some(Cpu(1))).is_err());
}

#[test]
fn no_path_leads_out_of_an_input_or_an_output() {
    let folder = tempfile::tempdir().unwrap();
    let (inside, outside) = (folder.path().join("inside"), folder.path().join("outside"));
    std::fs::create_dir(&inside).unwrap();
    [inside.join("data"), outside.clone()].iter().for_each(|path| std::fs::write(path, "").unwrap());
    std::os::unix::fs::symlink(&outside, inside.join("link")).unwrap();
    let mut broker = Broker::new(Grant { outputs: vec![inside.clone()], ..Grant::default() });
    let mut serves = |request| broker.serve(&request, None).is_ok();
    let read = |name| Request::OpenInput { path: inside.join(name).into(), access: Access::Read };
    assert_eq!(["data", "link", "../outside"].map(|name| serves(read(name))), [true, false, false]);
    let write = |name| Request::ChangeOutput(OutputChange::CreateFile(inside.join(name).into()));
    assert_eq!(["new", "link", "../outside"].map(|name| serves(write(name))), [true, false, false]);
    assert!(!serves(Request::ChangeOutput(OutputChange::RemoveDirectory(inside.join("..").into()))));
}
