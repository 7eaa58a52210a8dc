//! `record --view`. The viewer is a process of its own, and starts before the recorder gives up its privilege, since
//! root must still be able to become another user. It waits for a byte on its standard input, and ends when that closes.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};

use crate::cli::arguments::Decoding;

pub struct WaitingViewer(Child);

impl WaitingViewer {
    pub fn start(recording: &Path, decoding: &Decoding) -> Result<WaitingViewer> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["view", "--after-record", &format!("--jobs={}", decoding.jobs()), "--input"]);
        // In a group of its own, it outlasts the Ctrl-C that ends the recording.
        command.arg(std::path::absolute(recording)?).stdin(Stdio::piped()).process_group(0);
        Ok(WaitingViewer(command.spawn().context("cannot start the viewer; record without --view")?))
    }

    /// The recording is complete. This returns if the viewer fails, and a signal ends the program with `status`.
    pub fn show(mut self, status: u8) -> Result<()> {
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            signal_hook::flag::register_conditional_shutdown(signal, status.into(), Arc::new(AtomicBool::new(true)))?;
        }
        let mut pipe = self.0.stdin.take().expect("it was asked for");
        pipe.write_all(b"\n")?;
        self.0.wait()?;
        Ok(())
    }
}

/// False if there will be no recording.
pub(super) fn wait_for_recorder() -> bool {
    io::stdin().read_exact(&mut [0]).is_ok()
}

/// It starts a thread, so root must have been given up.
pub(super) fn end_with_recorder() {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
}
