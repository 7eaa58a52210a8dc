//! gdb's packets on the standard input and output.

use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, Read, Stdin, Write};
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam::channel::{RecvTimeoutError, Sender, bounded};
use gdbstub::common::Signal;
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine;
use gdbstub::stub::{GdbStub, MultiThreadStopReason};
use gdbstub::target::ext::base::reverse_exec::ReplayLogPosition;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::replay::Direction;
use super::stub::{Stop, Stub};
use crate::units::Tid;

const CTRL_C: u8 = 3;

/// gdb gives up after some seconds of silence, and the index can take longer. It passes over bytes between packets.
pub struct KeepWaiting(Option<(Sender<()>, JoinHandle<()>)>);

impl KeepWaiting {
    pub fn start() -> KeepWaiting {
        const PERIOD: Duration = Duration::from_secs(1);
        let (alive, ended) = bounded(0);
        let thread = std::thread::spawn(move || {
            while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) && io::stdout().write_all(b"\n").is_ok()
            {
            }
        });
        KeepWaiting(Some((alive, thread)))
    }
}

impl Drop for KeepWaiting {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.0.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}

fn packet(body: &[u8]) -> Vec<u8> {
    let checksum = body.iter().fold(0_u8, |sum, &byte| sum.wrapping_add(byte));
    [b"$", body, format!("#{checksum:02x}").as_bytes()].concat()
}

struct Pipe {
    input: BufReader<Stdin>,
    output: Vec<u8>,
    /// The signal of the first stop. gdbstub always gives SIGTRAP for that one.
    first_signal: Option<Signal>,
}

impl Pipe {
    /// `None` once gdb has gone.
    fn read(&mut self) -> io::Result<Option<u8>> {
        self.input.by_ref().bytes().next().transpose()
    }

    fn is_interrupted(&mut self) -> bool {
        let stdin = io::stdin();
        let is_ready =
            poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).is_ok_and(|ready| ready != 0);
        (is_ready || !self.input.buffer().is_empty())
            && self.input.fill_buf().is_ok_and(|bytes| bytes.is_empty() || bytes.contains(&CTRL_C))
    }

    /// Text for gdb's console. It can be sent while the target runs.
    fn print(&mut self, text: &str) {
        let body = text.bytes().fold("O".to_owned(), |mut body, byte| {
            let _ = write!(body, "{byte:02x}");
            body
        });
        self.output.extend(packet(body.as_bytes()));
    }
}

impl Connection for Pipe {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.output.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(start) = memchr::memmem::find(&self.output, b"$T05thread:")
            && let Some(Signal(signal)) = self.first_signal
        {
            let rest = self.output.split_off(start);
            let fields = &rest["$T05".len()..rest.len() - "#00".len()];
            self.output.extend(packet(&[format!("T{signal:02x}").as_bytes(), fields].concat()));
        }
        let mut out = io::stdout().lock();
        out.write_all(&std::mem::take(&mut self.output))?;
        out.flush()
    }
}

/// gdb has numbers of its own for signals.
fn crash_signal(stub: &Stub<'_>) -> Signal {
    match stub.replay.process.crash().and_then(|crash| crash.signal) {
        Some("SIGSEGV") => Signal::SIGSEGV,
        Some("SIGBUS") => Signal::SIGBUS,
        Some("SIGILL") => Signal::SIGILL,
        Some("SIGFPE") => Signal::SIGFPE,
        Some("SIGABRT") => Signal::SIGABRT,
        Some("SIGSYS") => Signal::SIGSYS,
        Some("SIGTRAP") => Signal::SIGTRAP,
        _ => Signal::UNKNOWN,
    }
}

fn go_on(stub: &mut Stub<'_>, pipe: &mut Pipe) -> Result<MultiThreadStopReason<u64>> {
    pipe.first_signal = None;
    pipe.flush()?;
    let stop = stub.go_on(&mut || pipe.is_interrupted())?;
    let tid = stub.tid_of(stub.now.thread);
    let with = |signal| MultiThreadStopReason::SignalWithThread { tid, signal };
    Ok(match stop {
        Stop::Stepped => with(Signal::SIGTRAP),
        Stop::Breakpoint => MultiThreadStopReason::SwBreak(tid),
        Stop::Crash => with(crash_signal(stub)),
        Stop::Interrupted => with(Signal::SIGINT),
        Stop::Blocked(text) => {
            pipe.print(&text);
            with(Signal::SIGZERO)
        }
        Stop::End(Direction::Forward) => {
            MultiThreadStopReason::ReplayLog { tid: Some(tid), pos: ReplayLogPosition::End }
        }
        Stop::End(Direction::Backward) => {
            MultiThreadStopReason::ReplayLog { tid: Some(tid), pos: ReplayLogPosition::Begin }
        }
    })
}

/// Follows the packets for `Hc`, which names the thread that goes backward. gdbstub would put a stale thread for "any".
fn note_resumed_thread(stub: &mut Stub<'_>, request: &mut Vec<u8>, byte: u8) {
    match byte {
        b'$' => request.clear(),
        b'#' if let Some(id) = request.strip_prefix(b"Hc") => {
            let tid = String::from_utf8_lossy(id).rsplit('.').next().and_then(|tid| u32::from_str_radix(tid, 16).ok());
            stub.alone = tid.and_then(|tid| stub.replay.thread_with(Tid(tid)));
        }
        _ => request.push(byte),
    }
}

pub fn run(mut stub: Stub<'_>) -> Result<()> {
    let first_signal = stub.has_crashed.then(|| crash_signal(&stub));
    let pipe = Pipe { input: BufReader::new(io::stdin()), output: Vec::new(), first_signal };
    let failed = |error| anyhow!("gdb's protocol has failed: {error}");
    let mut state = GdbStub::new(pipe).run_state_machine(&mut stub).map_err(failed)?;
    let mut request = Vec::new();
    loop {
        state = match state {
            GdbStubStateMachine::Idle(mut idle) => {
                let Some(byte) = idle.borrow_conn().read()? else { return Ok(()) };
                note_resumed_thread(&mut stub, &mut request, byte);
                idle.incoming_data(&mut stub, byte)
            }
            GdbStubStateMachine::Running(mut running) => {
                let reason = go_on(&mut stub, running.borrow_conn())?;
                running.report_stop(&mut stub, reason)
            }
            // The search has seen it already, or had ended before it came.
            GdbStubStateMachine::CtrlCInterrupt(interrupt) => {
                interrupt.interrupt_handled(&mut stub, None::<MultiThreadStopReason<u64>>)
            }
            GdbStubStateMachine::Disconnected(mut gone) => return Ok(gone.borrow_conn().flush()?),
        }
        .map_err(failed)?;
    }
}
