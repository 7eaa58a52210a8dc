//! The command line: one file for each command. Arguments become validated types before work starts.

mod arguments;
mod chain;
mod check;
mod crash;
mod debug;
mod debuginfod;
mod diff;
mod dump;
mod explain;
mod export;
mod guest;
mod input;
mod kcore;
mod live;
mod look_up;
mod manual;
mod names;
mod output;
mod progress;
mod record;
mod remote;
mod report;
mod script;
mod stall;
mod trigger;
mod values;
mod view;

use std::io::{self};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use nix::unistd::{Gid, Uid};
use output::{TRACING_FAILED, say};

use crate::session::{CannotRun, NoSuchFilter};

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Record Intel Processor Trace, and decode it exactly, while it runs or afterwards.
#[derive(Debug, Parser)]
#[command(name = "ptscope", version, max_term_width = 100)]
#[command(
    after_help = "Examples:\n  ptscope check\n  ptscope live --software -- ls -lR /usr/include\n  ptscope record -- gzip big.txt && ptscope report"
)]
struct Cli {
    /// Log each stage and each request to the kernel; twice, those that come many times a second too
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Logging")]
    verbose: u8,

    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Check(check::Arguments),
    Record(record::Arguments),
    Live(live::Arguments),
    Report(report::Arguments),
    View(view::Arguments),
    Script(script::Arguments),
    Dump(dump::Arguments),
    Export(export::Arguments),
    Explain(explain::Arguments),
    Debug(debug::Debug),
    Gdbserver(debug::Server),
    Diff(diff::Arguments),
    Guest(guest::Record),
    Store(guest::Store),
    Kcore(kcore::Arguments),
    Man(manual::Man),
    Completions(manual::Completions),
}

/// Runs the `ptscope` program.
pub fn main() -> ExitCode {
    let command = std::env::args_os().skip(1).find(|argument| !argument.as_encoded_bytes().starts_with(b"-"));
    let is_tracing = command.is_some_and(|command| command == "record" || command == "live" || command == "guest");
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let failure = if is_tracing { TRACING_FAILED } else { BAD_USAGE };
            return if error.use_stderr() { failure.into() } else { ExitCode::SUCCESS };
        }
    };
    start_log(cli.verbose);
    let outcome = run(cli.command);
    crate::privilege::end_broker();
    match outcome {
        Ok(status) => status.into(),
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("{error:#}"));
            if let Some(NoSuchFilter { pattern, absence }) = error.downcast_ref() {
                say(look_up::absence_words(pattern, absence, false));
                say(format_args!("for a function in another library, write {}@LIBRARY", pattern.text));
            }
            let failure = if is_tracing { TRACING_FAILED } else { FAILED };
            error.downcast_ref().map_or(failure, CannotRun::exit_code).into()
        }
    }
}

fn start_log(verbosity: u8) {
    let level = match verbosity {
        0 if std::env::var_os("PTSCOPE_DEBUG").is_none() => return,
        0 | 1 => tracing::Level::DEBUG,
        _ => tracing::Level::TRACE,
    };
    tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level).init();
}

fn run(command: Command) -> Result<u8> {
    ensure!(
        Uid::current() == Uid::effective() && Gid::current() == Gid::effective(),
        "ptscope is not safe to install setuid or setgid; remove the bit and use sudo"
    );
    match command {
        Command::Check(arguments) => check::run(&arguments),
        Command::Record(arguments) => record::run(arguments),
        Command::Live(arguments) => live::run(arguments),
        Command::Report(arguments) => report::run(arguments).map(|()| 0),
        Command::View(arguments) => view::run(arguments).map(|()| 0),
        Command::Script(arguments) => script::run(arguments).map(|()| 0),
        Command::Dump(arguments) => dump::run(&arguments).map(|()| 0),
        Command::Export(arguments) => export::run(arguments).map(|()| 0),
        Command::Explain(arguments) => explain::run(&arguments).map(|()| 0),
        Command::Debug(arguments) => debug::debug(arguments),
        Command::Gdbserver(arguments) => debug::serve(arguments).map(|()| 0),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Guest(arguments) => guest::record(arguments),
        Command::Store(arguments) => guest::store(&arguments).map(|()| 0),
        Command::Kcore(arguments) => kcore::run(arguments).map(|()| 0),
        Command::Man(arguments) => manual::man(&arguments, Cli::command()).map(|()| 0),
        Command::Completions(arguments) => manual::completions(&arguments, Cli::command()).map(|()| 0),
    }
}

/// A reader such as `head` has had enough, which is no failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
