//! `ptscope gdbserver` and `ptscope debug`

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::arguments::{Decoding, Under};
use super::input::{Input, Source};
use super::output::say;
use super::values;
use crate::debugger::{self, Hook, KeepWaiting, Options};
use crate::session::Recording;

/// What both commands replay.
#[derive(Debug, Args)]
struct Replayed {
    #[command(flatten)]
    source: Source,

    /// Only these threads, which also picks their process [default: that of the crash or the hit, or else the busiest]
    #[arg(long, value_name = "TID[,TID]", value_delimiter = ',', value_parser = values::id)]
    tid: Vec<u32>,

    #[command(flatten)]
    decoding: Decoding,
}

/// Speak gdb's remote protocol on the standard input and output, to step through a recording in both directions
#[derive(Debug, Args)]
#[command(after_help = "Example:\n  gdb -ex 'target remote | ptscope gdbserver -i crash.data'")]
pub struct Server {
    /// The directory for the copies of the code, which `debug` has made.
    #[arg(long, hide = true)]
    directory: Option<PathBuf>,

    #[command(flatten)]
    replayed: Replayed,
}

/// Step through a recording in gdb, backward too, from its crash, its hit or its end
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope record --snapshot -- ./crashes-now-and-then; ptscope debug
  ptscope debug -i crash.data -- -batch -ex 'break close_idle' -ex reverse-continue -ex bt")]
pub struct Debug {
    #[command(flatten)]
    replayed: Replayed,

    /// Further arguments for gdb
    #[arg(last = true, value_name = "GDB ARGUMENT")]
    for_gdb: Vec<OsString>,
}

/// They come before gdb connects.
const SETTINGS: [&str; 5] = [
    // The server names its own copies of the files.
    "set sysroot /",
    // Each argument would be an error about memory.
    "set print frame-arguments presence",
    // gdb takes an unavailable return value for 0.
    "set print finish off",
    "handle SIGSEGV SIGBUS SIGILL SIGFPE SIGABRT SIGSYS nopass",
    "set confirm off",
];

impl Replayed {
    fn open(self) -> Result<(Recording, Input)> {
        let Replayed { source, tid, decoding } = self;
        ensure!(source.raw.is_none(), "a raw trace has no processes to replay; name a recording with -i");
        ensure!(source.path() != "-", "the standard input is for gdb; name the recording's file with -i");
        let input = Input { source, tid, ..Input::of("".as_ref(), Under { under: None }, decoding, Vec::new()) };
        input.begin_reading()?;
        Ok((input.open_flow()?, input))
    }
}

fn temporary_directory() -> Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix("ptscope-").tempdir().context("cannot make a temporary directory; set TMPDIR")
}

pub fn serve(Server { directory, replayed }: Server) -> Result<()> {
    let (recording, input) = replayed.open()?;
    let waiting = KeepWaiting::start();
    let own = temporary_directory()?;
    let options = Options {
        jobs: input.decoding.jobs(),
        directory: directory.as_deref().unwrap_or(own.path()),
        hook: directory.clone().map(|directory| Hook { directory }),
        say: |text| say(text),
    };
    debugger::serve(&recording, &options, waiting)
}

pub fn debug(Debug { replayed, for_gdb }: Debug) -> Result<u8> {
    // The server would say the same, but in the midst of gdb's complaints.
    replayed.open()?;
    let directory = temporary_directory()?;
    let own =
        std::env::args_os().skip_while(|argument| argument != "debug").skip(1).take_while(|argument| argument != "--");
    let head = [std::env::current_exe()?.into(), "gdbserver".into(), "--directory".into(), directory.path().into()];
    let words = Vec::from_iter(head.into_iter().chain(own));
    let server = shlex::bytes::try_join(words.iter().map(|word: &OsString| word.as_encoded_bytes()))?;
    let debug_files = format!("set debug-file-directory {}/usr/lib/debug:/usr/lib/debug", directory.path().display());
    let script = directory.path().join("settings.gdb");
    let hook = Hook { directory: directory.path().into() }.definition();
    std::fs::write(&script, [SETTINGS.join("\n"), debug_files, hook].join("\n"))?;

    let mut gdb = Command::new("gdb");
    gdb.args(["--quiet", "--command"]).arg(script).arg("--eval-command");
    gdb.arg(OsString::from_vec([b"target remote | ", &server[..]].concat())).args(for_gdb);
    let mut gdb = gdb.spawn().context("cannot start gdb; install it")?;
    // Ctrl-C is gdb's, and the directory must outlast it.
    signal_hook::flag::register(libc::SIGINT, Arc::default())?;
    Ok(gdb.wait()?.code().map_or(1, |code| code as u8))
}
