//! `ptscope script`

use std::io::Write;
use std::ops::ControlFlow;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::arguments::{Decoding, Input};
use super::tell_caveats;
use crate::view::listing::Branches;

/// List what was executed, in order of time
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope script --show branches | less -S
  ptscope script --show addresses | wc -l")]
pub struct Arguments {
    /// What to list
    #[arg(long, value_name = "WHAT", default_value = "branches")]
    show: Show,

    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Show {
    /// Each transfer of control, with its thread, CPU and time
    Branches,
    /// The address of each instruction, and nothing else
    Addresses,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let recording = arguments.input.open()?;
    let (source, mut out) = (recording.setup.source, super::stdout());
    let gaps = match arguments.show {
        Show::Branches => {
            let mut listing = Branches::new(out, recording.setup.clock());
            recording.list(&mut listing);
            // The listing shows its gaps where they fall.
            listing.finish().map(|()| Vec::new())?
        }
        Show::Addresses => {
            let mut result = Ok(());
            let gaps = recording.walk(|_, address| {
                result = writeln!(out, "{:x}", address.0);
                if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            result.and_then(|()| out.flush()).map(|()| gaps)?
        }
    };
    tell_caveats(source, &gaps, None);
    Ok(())
}
