//! Measures what a probe costs each time that it fires, on this thread.

use std::fs::File;
use std::hint::black_box;
use std::os::fd::AsFd;
use std::time::Instant;

use perf_event_open_sys::bindings::perf_event_attr;

use super::news::Method;
use crate::capture::probes::{Tracefs, attrs};
use crate::capture::{PerfEvent, synthesize, this_thread};
use crate::privilege::Probe;
use crate::units::{Address, FileOffset, Nanos, Pid, Thread};

#[inline(never)]
extern "C" fn in_user_code() {
    black_box(Instant::now());
}

extern "C" fn in_kernel() {
    black_box(nix::unistd::getppid());
}

/// The cost, and the probe, which is slow to close.
pub fn measure(method: Method, tracefs: Option<&Tracefs>) -> Option<(Nanos, PerfEvent)> {
    let function: extern "C" fn() = if method == Method::Kprobes { in_kernel } else { in_user_code };
    let address = Address(function as usize as u64);
    let attr: perf_event_attr = match method {
        Method::Breakpoints => attrs::breakpoint(address),
        Method::Uprobes => {
            let ours = synthesize::executable_maps(Thread::leader(Pid(std::process::id())));
            let map = ours.iter().find(|map| (map.start..map.start.plus(map.length)).contains(&address))?;
            let probe = Probe::User(FileOffset(map.offset.0 + (address.0 - map.start.0)));
            let program = File::open("/proc/self/exe").ok()?;
            attrs::tracepoint(tracefs?.define([probe], Some(program.as_fd())).ok()?, false)
        }
        Method::Kprobes => attrs::tracepoint(tracefs?.define([Probe::Getppid], None).ok()?, true),
    };
    let alone = median_time(function);
    let probe = PerfEvent::open(&attr, Some(this_thread()), None).ok()?;
    probe.enable().ok()?;
    let probed = median_time(function);
    probe.disable().ok()?;
    Some((probed - alone, probe))
}

fn median_time(function: extern "C" fn()) -> Nanos {
    let mut times = [(); 31].map(|()| {
        let start = Instant::now();
        black_box(function)();
        start.elapsed()
    });
    times.sort();
    times[times.len() / 2].into()
}
