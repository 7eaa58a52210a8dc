//! The events that probes are.

use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use crate::capture::sys::PerfEvent;
use crate::stream::ProbeSample;
use crate::stream::wire::Layout;
use crate::units::{Address, Cpu, Tid};

/// A thread has so many execution breakpoints.
pub const BREAKPOINTS: usize = 4;

/// It samples the registers, and in user code the top of the stack.
fn sampling(type_: u32, in_kernel: bool) -> perf_event_attr {
    let mut attr = perf_event_attr { type_, sample_type: Layout::OURS.0, ..Default::default() };
    attr.sample_period = 1;
    attr.set_sample_id_all(1);
    attr.set_exclude_hv(1);
    attr.set_disabled(1);
    if in_kernel {
        attr.sample_type |= u64::from(abi::PERF_SAMPLE_REGS_INTR);
        attr.sample_regs_intr = ProbeSample::REGISTERS;
    } else {
        attr.set_exclude_kernel(1);
        attr.sample_type |= u64::from(abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER);
        attr.sample_regs_user = ProbeSample::REGISTERS;
        attr.sample_stack_user = 8;
    }
    attr
}

pub fn breakpoint(address: Address) -> perf_event_attr {
    let mut attr = sampling(abi::PERF_TYPE_BREAKPOINT, false);
    attr.bp_type = abi::HW_BREAKPOINT_X;
    attr.bp_addr = address.0;
    attr.bp_len = size_of::<libc::c_long>() as u64;
    attr
}

pub fn tracepoint(id: u64, in_kernel: bool) -> perf_event_attr {
    let attr = sampling(abi::PERF_TYPE_TRACEPOINT, in_kernel);
    perf_event_attr { config: id, sample_type: attr.sample_type | u64::from(abi::PERF_SAMPLE_RAW), ..attr }
}

/// Opens a probe that belongs to one program, and goes at an exec. Before Linux 5.13 it stays.
pub fn open_for_program(mut attr: perf_event_attr, thread: Tid, cpu: Cpu) -> nix::Result<PerfEvent> {
    let plain = attr;
    attr.set_remove_on_exec(1);
    match PerfEvent::open(&attr, Some(thread), Some(cpu)) {
        Err(Errno::EINVAL) => PerfEvent::open(&plain, Some(thread), Some(cpu)),
        outcome => outcome,
    }
}
