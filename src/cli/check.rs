//! `ptscope check`

use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::output::stdout;
use super::values;
use crate::session::{Scope, check};
use crate::units::Pid;
use crate::view::{diagnosis, write_json};

/// Say whether tracing works here, and if not, what to do
#[derive(Debug, Args)]
#[command(after_help = "\
The status is 0 if tracing works now, and 1 if it does not.

Examples:
  ptscope check
  sudo ptscope check -a --kernel")]
pub struct Arguments {
    /// Ask about tracing every process, not only your own code
    #[arg(short, long)]
    all_cpus: bool,

    /// Ask about tracing this running process
    #[arg(short, long, value_name = "PID[,PID]", value_delimiter = ',', value_parser = values::id, conflicts_with = "all_cpus")]
    pid: Vec<u32>,

    /// Ask about tracing the kernel too
    #[arg(long)]
    kernel: bool,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let (scope, wanted) = match &arguments.pid[..] {
        [] if arguments.all_cpus => (Scope::Cpus(None), "every process"),
        [] => (Scope::Command, "your own code"),
        pids => (Scope::Processes(pids.iter().copied().map(Pid).collect()), "that process"),
    };
    let outcome = check(scope, arguments.kernel)?;
    let mut out = stdout();
    let wanted = format!("{wanted}{}", if arguments.kernel { " and the kernel" } else { "" });
    let written =
        if arguments.json { write_json(&mut out, &outcome) } else { diagnosis::write(&mut out, &outcome, &wanted) };
    match written.and_then(|()| out.flush()) {
        // The status is the verdict, whether or not anyone reads on.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(u8::from(!outcome.usable)),
    }
}
