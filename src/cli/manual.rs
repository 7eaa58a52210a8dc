//! `ptscope man` and `ptscope completions`, which come from the same definition as the help.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use clap_complete::Shell;

use crate::privilege;

/// Write the manual pages
#[derive(Debug, Args)]
#[command(after_help = "Example:\n  ptscope man -o ~/.local/share/man/man1")]
pub struct Man {
    /// The directory for a page on each command [default: print the first page]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

/// Print a shell's completions
#[derive(Debug, Args)]
#[command(after_help = "Example:\n  ptscope completions bash >~/.local/share/bash-completion/completions/ptscope")]
pub struct Completions {
    /// The shell that is to read them
    shell: Shell,
}

pub fn man(arguments: &Man, command: clap::Command) -> Result<()> {
    // No input is read, so plain root can keep its capabilities.
    if privilege::User::invoking().is_some() {
        privilege::give_up()?;
    }
    let Some(directory) = &arguments.output else {
        return Ok(clap_mangen::Man::new(command).render(&mut std::io::stdout())?);
    };
    let written = std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(command, directory));
    written.with_context(|| format!("cannot write to {} (choose another place with -o DIR)", directory.display()))
}

pub fn completions(arguments: &Completions, mut command: clap::Command) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "ptscope", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
