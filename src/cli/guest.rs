//! `ptscope guest` and `ptscope store`

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::arguments::DEFAULT_RECORDING;
use super::output::{say, tell_caveats};
use super::values;
use crate::capture::Request;
use crate::privilege::User;
use crate::session::{
    Control, GUEST_SIDEBAND_DIR, GuestPath, IfBlind, Keep, Scope, Session, begin_reading, store_guest,
};
use crate::view::format::{bytes, counted, duration};

/// Inside a KVM guest, record what the host needs to follow its programs; needs root, but no Intel PT
#[derive(Debug, Args)]
#[command(after_help = "\
Example:
  guest$ sudo ptscope guest -o sideband
  host$  sudo ptscope record --kernel -p $(pidof qemu-system-x86_64) --duration 1s
  host$  ptscope report --guest sideband     # after Ctrl-C in the guest, and copying sideband out")]
pub struct Record {
    /// The directory to create; one that is already there is kept as DIR.old
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Stop after this long, such as 30s; a command is ended with SIGTERM
    #[arg(long, value_parser = values::duration)]
    duration: Option<Duration>,
    /// Under sudo, run the command as root instead of as the invoking user
    #[arg(long, requires = "command")]
    as_root: bool,
    /// A command to run; the whole guest is recorded for as long as it does
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn record(Record { output, duration: limit, as_root, command }: Record) -> Result<u8> {
    ensure!(nix::unistd::Uid::effective().is_root(), "`guest` records every process and the kernel; run it with sudo");
    let ending = if command.is_empty() && limit.is_none() { "; press Ctrl-C to stop" } else { "" };
    let request = Request {
        scope: Scope::Cpus(None),
        keep: Keep::GuestSideband,
        kernel: true,
        command,
        duration: limit,
        run_as: User::invoking().filter(|_| !as_root),
        if_blind: IfBlind::Ignore,
        ..Request::default()
    };
    let session = Session::start(request, Some(&output), None, &Control::default())?;
    say(format_args!("recording this guest; the host can trace it now{ending}"));
    let finished = session.record()?;
    if let Some((path, written)) = &finished.recording {
        let (elapsed, objects) = (duration(finished.elapsed.into()), counted(written.objects as u64, "object"));
        say(format_args!(
            "recorded {elapsed} of side-band to {}, with the code of {objects} ({}); copy it to the host, and give it \
             with --guest",
            path.display(),
            bytes(written.code_bytes),
        ));
    }
    tell_caveats(&finished.caveats);
    Ok(finished.ending.exit_code())
}

/// Put a guest's side-band into its host's recording for good, so that no command needs --guest
#[derive(Debug, Args)]
#[command(after_help = "Example:\n  ptscope store --guest sideband")]
pub struct Store {
    /// The host's recording
    #[arg(short, long, value_name = "DIR", default_value = DEFAULT_RECORDING)]
    input: PathBuf,
    /// What `ptscope guest -o DIR` wrote in the guest; PID is the hypervisor's
    #[arg(long, value_name = "[PID=]DIR", value_parser = values::guest_path, required = true)]
    guest: Vec<GuestPath>,
}

pub fn store(Store { input, guest }: &Store) -> Result<()> {
    let parent = input.join(GUEST_SIDEBAND_DIR);
    begin_reading(guest.iter().map(|(_, path)| path.as_path()).collect(), &[&parent, &parent.join("PID")])?;
    for guest in guest {
        let (hypervisor, warnings) = store_guest(input, guest)?;
        warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
        say(format_args!("stored {} in {}, as the guest of pid {hypervisor}", guest.1.display(), input.display()));
    }
    Ok(())
}
