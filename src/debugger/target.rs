//! The stub as gdbstub's traits have it.

use anyhow::{Error, Result};
use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::target::ext::auxv::{Auxv, AuxvOps};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::{
    MultiThreadBase, MultiThreadResume, MultiThreadResumeOps, MultiThreadSchedulerLocking,
    MultiThreadSchedulerLockingOps, MultiThreadSingleStep, MultiThreadSingleStepOps,
};
use gdbstub::target::ext::base::reverse_exec::{ReverseCont, ReverseContOps, ReverseStep, ReverseStepOps};
use gdbstub::target::ext::base::single_register_access::{SingleRegisterAccess, SingleRegisterAccessOps};
use gdbstub::target::ext::breakpoints::{
    Breakpoints, BreakpointsOps, HwBreakpoint, HwBreakpointOps, HwWatchpoint, HwWatchpointOps, SwBreakpoint,
    SwBreakpointOps, WatchKind,
};
use gdbstub::target::ext::exec_file::{ExecFile, ExecFileOps};
use gdbstub::target::ext::libraries::{LibrariesSvr4, LibrariesSvr4Ops};
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd, MonitorCmdOps};
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{Target, TargetError, TargetResult};

use super::hook::Hook;
use super::layout::Layout;
use super::registers::{Amd64, KnownRegisters, RegisterNumber};
use super::replay::Direction;
use super::stub::{Resume, Stub};
use crate::units::{self, Address};

/// Copies the part of `bytes` that a request for a transfer names.
fn part(bytes: &[u8], offset: u64, length: usize, buffer: &mut [u8]) -> usize {
    let rest = bytes.get(offset as usize..).unwrap_or_default();
    let length = rest.len().min(length).min(buffer.len());
    buffer[..length].copy_from_slice(&rest[..length]);
    length
}

impl Stub<'_> {
    pub fn tid_of(&self, thread: usize) -> Tid {
        Tid::new(self.replay.process.threads[thread].tid.0 as usize).unwrap_or(Tid::MIN)
    }

    fn thread_of(&self, tid: Tid) -> usize {
        self.replay.thread_with(units::Tid(tid.get() as u32)).unwrap_or(self.selected)
    }

    /// The protocol has only a number for an error, and gdb shows the standard error of its pipe.
    fn refuse<T>(&self, reason: &str) -> TargetResult<T, Self> {
        (self.say)(reason);
        Err(TargetError::NonFatal)
    }
}

const NO_WRITES: &str =
    "a recording cannot be changed, so no register or memory can be written, and no function called";

impl Target for Stub<'_> {
    type Arch = Amd64;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, Amd64, Error> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_monitor_cmd(&mut self) -> Option<MonitorCmdOps<'_, Self>> {
        Some(self)
    }

    fn support_exec_file(&mut self) -> Option<ExecFileOps<'_, Self>> {
        Some(self)
    }

    fn support_auxv(&mut self) -> Option<AuxvOps<'_, Self>> {
        Some(self)
    }

    fn support_libraries_svr4(&mut self) -> Option<LibrariesSvr4Ops<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadBase for Stub<'_> {
    fn read_registers(&mut self, registers: &mut KnownRegisters, tid: Tid) -> TargetResult<(), Self> {
        self.selected = self.thread_of(tid);
        registers.0 = self.layout(self.selected).map_err(TargetError::Fatal)?.registers;
        Ok(())
    }

    fn write_registers(&mut self, _: &KnownRegisters, _: Tid) -> TargetResult<(), Self> {
        self.refuse(NO_WRITES)
    }

    fn read_addrs(&mut self, address: u64, buffer: &mut [u8], tid: Tid) -> TargetResult<usize, Self> {
        self.selected = self.thread_of(tid);
        let (address, mut length) = (Address(address), self.replay.memory.read(Address(address), buffer));
        // lldb reads any thread's stack without selecting that thread.
        let owner = Layout::owner_of(address).filter(|&owner| owner < self.replay.process.threads.len());
        for thread in [self.selected].into_iter().chain(owner) {
            if length == 0 {
                length = self.layout(thread).map_err(TargetError::Fatal)?.read(address, buffer);
            }
        }
        if length == 0 { Err(TargetError::NonFatal) } else { Ok(length) }
    }

    fn write_addrs(&mut self, _: u64, bytes: &[u8], _: Tid) -> TargetResult<(), Self> {
        // gdb first writes nothing, to see which packets there are.
        if bytes.is_empty() { Ok(()) } else { self.refuse(NO_WRITES) }
    }

    fn list_active_threads(&mut self, is_active: &mut dyn FnMut(Tid)) -> Result<()> {
        self.living_threads().for_each(|thread| is_active(self.tid_of(thread)));
        Ok(())
    }

    fn support_single_register_access(&mut self) -> Option<SingleRegisterAccessOps<'_, Tid, Self>> {
        Some(self)
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }

    fn support_thread_extra_info(&mut self) -> Option<ThreadExtraInfoOps<'_, Self>> {
        Some(self)
    }
}

/// lldb reads all registers at once only up to the first that is unavailable.
impl SingleRegisterAccess<Tid> for Stub<'_> {
    fn read_register(&mut self, tid: Tid, number: RegisterNumber, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        let layout = self.layout(self.thread_of(tid)).map_err(TargetError::Fatal)?;
        let value = number.0.and_then(|number| layout.registers[number]);
        // lldb would show an unavailable register as 0xcc…, but shows an error as one.
        Ok(part(&value.ok_or(TargetError::NonFatal)?.to_le_bytes(), 0, usize::MAX, buffer))
    }

    fn write_register(&mut self, _: Tid, _: RegisterNumber, _: &[u8]) -> TargetResult<(), Self> {
        self.refuse(NO_WRITES)
    }
}

impl MultiThreadResume for Stub<'_> {
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<()> {
        self.resume = Resume::CONTINUE;
        Ok(())
    }

    fn set_resume_action_continue(&mut self, tid: Tid, _: Option<Signal>) -> Result<()> {
        self.resume.threads.push(self.thread_of(tid));
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_reverse_step(&mut self) -> Option<ReverseStepOps<'_, Tid, Self>> {
        Some(self)
    }

    fn support_reverse_cont(&mut self) -> Option<ReverseContOps<'_, Tid, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Stub<'_> {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<()> {
        self.resume.stepping = Some(self.thread_of(tid));
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Stub<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        self.resume.is_locked = true;
        Ok(())
    }
}

impl ReverseStep<Tid> for Stub<'_> {
    /// gdb may be stepping over a breakpoint that it has taken out, so no other thread may stop.
    fn reverse_step(&mut self, _: Tid) -> Result<()> {
        let stepping = Some(self.alone.unwrap_or(self.selected));
        self.resume = Resume { direction: Direction::Backward, stepping, is_locked: true, ..Resume::CONTINUE };
        Ok(())
    }
}

impl ReverseCont<Tid> for Stub<'_> {
    fn reverse_cont(&mut self) -> Result<()> {
        let (threads, is_locked) = (Vec::from_iter(self.alone), self.alone.is_some());
        self.resume = Resume { direction: Direction::Backward, stepping: None, threads, is_locked };
        Ok(())
    }
}

impl Breakpoints for Stub<'_> {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_breakpoint(&mut self) -> Option<HwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_watchpoint(&mut self) -> Option<HwWatchpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for Stub<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.breakpoints.insert(Address(address));
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.breakpoints.remove(&Address(address));
        Ok(true)
    }
}

impl HwBreakpoint for Stub<'_> {
    fn add_hw_breakpoint(&mut self, address: u64, kind: usize) -> TargetResult<bool, Self> {
        self.add_sw_breakpoint(address, kind)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, kind: usize) -> TargetResult<bool, Self> {
        self.remove_sw_breakpoint(address, kind)
    }
}

impl HwWatchpoint for Stub<'_> {
    fn add_hw_watchpoint(&mut self, _: u64, _: u64, _: WatchKind) -> TargetResult<bool, Self> {
        self.refuse("a trace has no reads or writes of memory to watch; set a breakpoint on the code that makes them")
    }

    fn remove_hw_watchpoint(&mut self, _: u64, _: u64, _: WatchKind) -> TargetResult<bool, Self> {
        Ok(true)
    }
}

impl ThreadExtraInfo for Stub<'_> {
    fn thread_extra_info(&self, tid: Tid, buffer: &mut [u8]) -> Result<usize> {
        Ok(part(self.replay.process.threads[self.thread_of(tid)].name.as_bytes(), 0, usize::MAX, buffer))
    }
}

impl MonitorCmd for Stub<'_> {
    fn handle_monitor_cmd(&mut self, command: &[u8], mut out: ConsoleOutput<'_>) -> Result<()> {
        self.hook.iter().try_for_each(Hook::stay)?;
        let answer = self.monitor(&String::from_utf8_lossy(command)).unwrap_or_else(|error| format!("{error:#}"));
        out.write_raw(format!("{answer}\n").as_bytes());
        Ok(())
    }
}

impl ExecFile for Stub<'_> {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(part(self.files.program.as_os_str().as_encoded_bytes(), offset, length, buffer))
    }
}

impl Auxv for Stub<'_> {
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(part(&self.files.auxv, offset, length, buffer))
    }
}

impl LibrariesSvr4 for Stub<'_> {
    fn get_libraries_svr4(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(part(self.files.libraries.as_bytes(), offset, length, buffer))
    }
}
