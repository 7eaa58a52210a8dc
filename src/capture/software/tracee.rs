//! What ptrace shows of a stopped thread.

use nix::sys::ptrace;

use crate::capture::synthesize;
use crate::pt::scan::Position;
use crate::units::{Address, Tid};
use crate::x86::{Insn, Mode, Reader};

/// What a step from some position would do.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    Instruction(Insn),
    SystemCall,
    /// `int n`, which a trace shows as an interrupt, or bytes that will fault.
    Trap,
}

/// Why a thread stopped with a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// An instruction completed.
    Step,
    /// A system call returned.
    SystemCall,
    /// The kernel has set up a signal handler, and nothing was executed.
    Handler,
    /// The signal is the program's own.
    Signal,
}

#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// Where the thread will go on.
    pub position: Position,
    /// Whether it has just made a system call that can map code.
    pub may_have_mapped: bool,
}

pub fn nix_pid(tid: Tid) -> nix::unistd::Pid {
    nix::unistd::Pid::from_raw(tid.0 as i32)
}

pub fn registers(tid: Tid) -> nix::Result<Registers> {
    const USER32_CS: u64 = 0x23;
    /// ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND and ERESTART_RESTARTBLOCK.
    const RESTARTS: [i32; 4] = [-512, -513, -514, -516];
    const MAPPING_CALLS: [i64; 5] =
        [libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_mremap, libc::SYS_shmat, libc::SYS_pkey_mprotect];
    let registers = ptrace::getregs(nix_pid(tid))?;
    let mode = if registers.cs == USER32_CS { Mode::Bits32 } else { Mode::Bits64 };
    let call = Some(i64::from(registers.orig_rax as i32)).filter(|&number| number >= 0);
    // The kernel restarts an interrupted system call by moving RIP back two bytes, unless a handler runs first.
    let will_restart = call.is_some() && RESTARTS.contains(&(registers.rax as i32));
    Ok(Registers {
        position: Position::in_host(Address(registers.rip.wrapping_sub(if will_restart { 2 } else { 0 })), mode),
        may_have_mapped: call.is_some_and(|number| mode == Mode::Bits32 || MAPPING_CALLS.contains(&number)),
    })
}

pub fn cause(tid: Tid, signal: i32) -> nix::Result<Cause> {
    if signal != libc::SIGTRAP {
        return Ok(Cause::Signal);
    }
    Ok(match ptrace::getsiginfo(nix_pid(tid))?.si_code {
        libc::TRAP_TRACE => Cause::Step,
        libc::TRAP_BRKPT => Cause::SystemCall,
        libc::SIGTRAP => Cause::Handler,
        _ => Cause::Signal,
    })
}

pub fn next(tid: Tid, position: Position) -> Next {
    // Read aligned words, since one that reaches into an unmapped page cannot be read at all.
    let first = position.address.0 & !7;
    let skip = position.address.0 as usize & 7;
    let mut bytes = Vec::with_capacity(24);
    for address in (0..3).map(|word| first.wrapping_add(8 * word)) {
        let Ok(word) = ptrace::read(nix_pid(tid), address as ptrace::AddressType) else { break };
        bytes.extend(word.to_le_bytes());
        match (&bytes[skip..], Reader::new(&bytes[skip..], position.mode).read()) {
            // SYSCALL and SYSENTER.
            ([0x0f, 0x05 | 0x34, ..], _) => return Next::SystemCall,
            // INT3, INT n and INT1.
            ([0xcc | 0xcd | 0xf1, ..], _) => break,
            (_, Ok(insn)) => return Next::Instruction(insn),
            (_, Err(_)) => {}
        }
    }
    Next::Trap
}

/// Whether a SIGTRAP has been raised for the thread and not yet reported.
pub fn has_pending_trap(tid: Tid) -> bool {
    let pending = synthesize::status_field(tid, "SigPnd:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    pending.is_some_and(|mask| mask >> (libc::SIGTRAP - 1) & 1 != 0)
}
