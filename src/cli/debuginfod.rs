//! `--debuginfod`: fetches files by their build-ids, through `debuginfod-find`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::say;
use crate::session::{Fetcher, User};
use crate::stream::{BuildId, printable, printable_path};

const PROGRAM: &str = "debuginfod-find";

/// It talks to the network, so it never runs as root: under sudo as the invoking user, and else as `nobody`.
#[derive(Debug)]
pub struct Debuginfod {
    user: Option<User>,
    /// For `nobody`, who has no home.
    cache: Option<TempDir>,
}

impl Debuginfod {
    pub fn new() -> Result<Debuginfod> {
        ensure!(
            std::env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.is_empty()),
            "--debuginfod needs a server; set DEBUGINFOD_URLS, which sudo drops unless told to keep it"
        );
        let debuginfod = match (User::invoking(), User::nobody_if_root()) {
            (None, Some(nobody)) => {
                let cache = tempfile::tempdir().and_then(|cache| nobody.give(cache.path()).map(|()| cache));
                Debuginfod { user: Some(nobody), cache: Some(cache.context("cannot make a cache for --debuginfod")?) }
            }
            (user, _) => Debuginfod { user, cache: None },
        };
        let trial = debuginfod.command().arg("--version").output();
        trial.with_context(|| format!("--debuginfod cannot run {PROGRAM}; install the debuginfod package"))?;
        Ok(debuginfod)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(PROGRAM);
        command.stdin(Stdio::null());
        if let Some(user) = &self.user {
            user.apply_to(&mut command);
        }
        if let Some(cache) = &self.cache {
            command.env("DEBUGINFOD_CACHE_PATH", cache.path());
        }
        command
    }
}

impl Fetcher for Debuginfod {
    fn fetch(&self, kind: &str, id: BuildId, object: &Path) -> Option<PathBuf> {
        let output = self.command().args([kind, &id.to_string()]).output().ok()?;
        if !output.status.success() {
            let why = printable(output.stderr.trim_ascii());
            say(format_args!("debuginfod gave no {kind} for {}: {why}", printable_path(object)));
            return None;
        }
        Some(OsStr::from_bytes(output.stdout.trim_ascii_end()).into())
    }
}
