//! `ptscope guest` and `ptscope store`

use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::arguments::DEFAULT_RECORDING;
use super::output::{say, tell_caveats};
use super::stall::exit_if_pipe_is_stuck;
use super::values;
use crate::capture::Request;
use crate::privilege::User;
use crate::privilege::sys::path_of;
use crate::session::{
    Control, GUEST_SIDEBAND_DIR, GuestPath, GuestPipe, IfBlind, Keep, Scope, Session, Streams, begin_reading,
    store_guest,
};
use crate::view::format::{bytes, counted, duration};

/// Inside a KVM guest, record what the host needs to follow its programs; needs root, but no Intel PT
#[derive(Debug, Args)]
#[command(after_help = "\
Example:
  guest$ sudo ptscope guest -o sideband
  host$  sudo ptscope record --kernel -p $(pidof qemu-system-x86_64) --duration 1s
  host$  ptscope report --guest sideband     # after Ctrl-C in the guest, and copying sideband out

  host$  ssh guest sudo ptscope guest -o - | sudo ptscope live --kernel --guest - -p $(pidof qemu-system-x86_64)")]
pub struct Record {
    /// The directory to create; one that is already there is kept as DIR.old. For `live` on the host, name a pipe
    /// instead: - for the standard output, a FIFO or a virtio port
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
    let pipe = open_pipe(&output, File::options().write(true), io::stdout().as_fd())?;
    // The command's output must not mix with the stream.
    let streams = Streams {
        output: (output == Path::new("-")).then(|| io::stderr().as_fd().try_clone_to_owned()).transpose()?,
        ..Streams::default()
    };
    let request = Request {
        streams,
        scope: Scope::Cpus(None),
        keep: Keep::GuestSideband,
        kernel: true,
        command,
        duration: limit,
        run_as: User::invoking().filter(|_| !as_root),
        if_blind: IfBlind::Ignore,
        ..Request::default()
    };
    let control = Control::default();
    let session = Session::start(request, pipe.is_none().then_some(&output), None, &control)?;
    say(format_args!("recording this guest; the host can trace it now{ending}"));
    let finished = match pipe {
        Some(pipe) => {
            exit_if_pipe_is_stuck(&control, pipe.try_clone()?);
            session.stream(pipe)?
        }
        None => session.record()?,
    };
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

/// Opens what `live --guest` names. It waits for the writer of each FIFO.
pub fn open_pipes(guests: Vec<GuestPath>) -> Result<Vec<GuestPipe>> {
    let open = |(hypervisor, path): GuestPath| {
        say(format_args!("waiting for the guest in {}", path.display()));
        let file = open_pipe(&path, File::options().read(true), io::stdin().as_fd())?.with_context(|| {
            format!(
                "{} is no pipe, and a directory is complete only afterwards; give `live` what `ptscope guest -o -` \
                 writes, through a FIFO or as --guest -",
                path.display()
            )
        })?;
        Ok(GuestPipe { hypervisor, path, file })
    };
    guests.into_iter().map(open).collect()
}

/// `None` unless `path` is a FIFO, a virtio port, or `-` for the `standard` stream.
fn open_pipe(path: &Path, options: &OpenOptions, standard: BorrowedFd<'_>) -> Result<Option<File>> {
    let file = if path == "-" {
        standard.try_clone_to_owned()?.into()
    } else {
        // Root opens it, so the file that is checked must be the very one that is opened.
        let Ok(found) = File::options().read(true).custom_flags(libc::O_PATH).open(path) else { return Ok(None) };
        let metadata = found.metadata()?;
        let port = format!("/sys/dev/char/{}:{}/subsystem", libc::major(metadata.rdev()), libc::minor(metadata.rdev()));
        let is_port = || std::fs::read_link(&port).is_ok_and(|class| class.ends_with("virtio-ports"));
        if !(metadata.file_type().is_fifo() || (metadata.file_type().is_char_device() && is_port())) {
            return Ok(None);
        }
        options.open(path_of(&found)).with_context(|| format!("cannot open {}", path.display()))?
    };
    ensure!(
        !file.is_terminal(),
        "a guest's side-band is binary, and - is a terminal here; use a pipe, and ssh without -t"
    );
    Ok(Some(file))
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
