//! Traces this thread for a moment, to see whether the trace unit writes anything.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::ring::{PAGE_SIZE, Rings};
use super::sys::{PerfEvent, this_thread};
use crate::host::{Pmu, Refusal};
use crate::pt::config::Config;
use crate::stream::wire::{self, Layout};
use crate::stream::{Aux, SidebandKind};
use crate::units::Address;

const ROUNDS: u64 = 1000;
/// Two for each round of the loop, and three for the system call that disables tracing.
pub const INSTRUCTIONS: u64 = 2 * ROUNDS + 3;

/// What the probe ran, and its trace, which is empty if the trace unit is blind.
#[derive(Debug)]
pub struct Sample {
    pub trace: Vec<u8>,
    pub address: Address,
    pub code: Vec<u8>,
}

/// Traces [`INSTRUCTIONS`] instructions.
pub fn sample(pmu: &Pmu) -> Result<Sample, Refusal> {
    run(pmu, true).map(|(sample, _)| sample)
}

/// Whether the trace unit writes nothing. The first try excludes user code as well as the kernel, so that it adds no
/// instruction to what another observer counts. Only if that shows neither packets nor a flag is the loop traced.
pub fn is_blind(pmu: &Pmu) -> Result<bool, Refusal> {
    let (first_try, is_flagged) = run(pmu, false)?;
    if is_flagged || !first_try.trace.is_empty() {
        return Ok(is_flagged);
    }
    Ok(sample(pmu)?.trace.is_empty())
}

/// Also returns whether the kernel flagged a pause.
fn run(pmu: &Pmu, with_instructions: bool) -> Result<(Sample, bool), Refusal> {
    let mut attr = perf_event_attr {
        type_: pmu.kind,
        config: Config::minimal().0,
        sample_type: Layout::OURS.0,
        ..Default::default()
    };
    attr.set_sample_id_all(1);
    attr.set_disabled(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr.set_exclude_user((!with_instructions).into());
    let event = PerfEvent::open(&attr, Some(this_thread()), None).map_err(Refusal::Open)?;
    let mut rings = Rings::map(&event, PAGE_SIZE, Some(4 * PAGE_SIZE), false)?;
    let code = spin(&event);

    let is_flagged = wire::decode_ring(&rings.take_records())
        .any(|sideband| matches!(sideband.kind, SidebandKind::Aux(aux) if aux.has(Aux::PARTIAL)));
    let trace = rings.take_range().and_then(|range| rings.save_trace(range)).map(Vec::from);
    let trace = trace.filter(|bytes| !is_flagged && bytes.iter().any(|&byte| byte != 0)).unwrap_or_default();
    Ok((Sample { trace, address: Address(code.as_ptr() as u64), code: code.to_vec() }, is_flagged))
}

/// Enables `event`, runs a loop and disables it, with no other instruction in between. Returns the code.
#[inline(never)]
fn spin(event: &PerfEvent) -> &'static [u8] {
    let start: *const u8;
    let end: *const u8;
    let status: i64;
    // SAFETY: the two requests take no argument and touch none of our memory, and every register that
    // changes is named. The labels enclose bytes of this function, which stay mapped and readable.
    let code = unsafe {
        std::arch::asm!(
            "lea {start}, [rip + 2f]",
            "lea {end}, [rip + 4f]",
            "syscall",
            "2:",
            "dec {rounds}",
            "jnz 2b",
            "mov eax, {ioctl}",
            "mov esi, {disable}",
            "syscall",
            "4:",
            start = out(reg) start,
            end = out(reg) end,
            rounds = inout(reg) ROUNDS => _,
            ioctl = const libc::SYS_ioctl,
            disable = const abi::DISABLE,
            inout("rax") libc::SYS_ioctl => status,
            in("rdi") i64::from(event.as_fd().as_raw_fd()),
            inout("rsi") u64::from(abi::ENABLE) => _,
            in("rdx") 0_u64,
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
        std::slice::from_raw_parts(start, end.offset_from_unsigned(start))
    };
    // Only the second outcome is known, since keeping the first would add an instruction to the trace.
    // If enabling failed, the trace is empty.
    let outcome = if status == 0 { "ok".to_owned() } else { Errno::from_raw(-status as i32).to_string() };
    tracing::debug!("ioctl ENABLE and DISABLE around the probe's loop {event}: {outcome}");
    code
}
