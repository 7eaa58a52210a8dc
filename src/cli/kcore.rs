//! `ptscope kcore`

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};

use super::output::{say, stdout};
use crate::privilege::User;
use crate::session::begin_reading;
use crate::session::kernel::{self, Saved};
use crate::view::format::counted;

/// Keep copies of the running kernel's code, for perf's recordings and for guests
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  sudo ptscope kcore save
  sudo ptscope kcore save -o guest-kernel
  ptscope kcore list")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,

    /// The build-id cache to use [default: the invoking user's ~/.debug]
    #[arg(long, value_name = "DIR", global = true)]
    buildid_dir: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Add a copy to perf's build-id cache, unless it has the same one, and print where it is
    #[command(after_help = "Example:\n  sudo ptscope kcore save")]
    Save {
        /// Write kcore, kallsyms and modules to this directory instead
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
    /// List the copies in the cache, the oldest first
    #[command(after_help = "Example:\n  ptscope kcore list")]
    List,
}

pub fn run(Arguments { action, buildid_dir }: Arguments) -> Result<()> {
    let cache = || {
        buildid_dir
            .or_else(User::cache)
            .context("there is no home directory to keep the cache in; name one with --buildid-dir")
    };
    let mut out = stdout();
    match action {
        Action::Save { output: Some(directory) } => {
            kernel::save_to(&directory)?;
            writeln!(out, "{}", directory.display())?;
        }
        Action::Save { output: None } => {
            let (path, is_new) = kernel::save_in(&cache()?)?;
            say(if is_new { "saved a new copy" } else { "the cache has the same copy already" });
            writeln!(out, "{}", path.display())?;
        }
        Action::List => {
            let cache = cache()?;
            begin_reading(vec![&cache], &[])?;
            let copies = kernel::list(&cache);
            if copies.is_empty() {
                say(format_args!(
                    "{} has no copy of a kernel; make one with `sudo ptscope kcore save`",
                    cache.display()
                ));
            }
            for Saved { path, time, relocation, modules, .. } in copies {
                let age = humantime::format_duration(Duration::from_secs(time.elapsed().unwrap_or_default().as_secs()));
                let modules = counted(modules.len() as u64, "module");
                writeln!(out, "{}  _text at {relocation}, {modules}, saved {age} ago", path.display())?;
            }
        }
    }
    Ok(out.flush()?)
}
