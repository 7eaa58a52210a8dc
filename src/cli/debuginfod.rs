//! `--debuginfod`: fetches files by their build-ids, through `debuginfod-find`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::Uid;

use super::output::say;
use crate::code::NamedFile;
use crate::privilege::{Link, Rights, User};
use crate::session::Fetcher;
use crate::stream::{BuildId, printable, printable_path};

const PROGRAM: &str = "debuginfod-find";

/// A process of its own runs the program. That talks to the network, so it never has uid 0: under sudo it is the
/// invoking user's, and for plain root `nobody`'s.
#[derive(Debug)]
pub struct Debuginfod {
    link: Mutex<Link>,
}

/// The path of a file, unless only its descriptor is of use to us; or what went wrong.
type Answer = Result<Option<PathBuf>, String>;

impl Debuginfod {
    /// Must be called before root is given up, and before the process has a second thread.
    pub fn new() -> Result<Debuginfod> {
        ensure!(
            std::env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.is_empty()),
            "--debuginfod needs a server; set DEBUGINFOD_URLS, which sudo drops unless told to keep it"
        );
        let (_, link) = Link::to_new_process(&[], |link| {
            if let Err(error) = serve(&link) {
                let _ = link.send(&Answer::Err(format!("{error:#}")), &[]);
            }
        })?;
        link.receive::<Answer>()?.0.map_err(|why| anyhow!(why))?;
        Ok(Debuginfod { link: Mutex::new(link) })
    }

    fn ask(&self, kind: &str, id: BuildId) -> Result<NamedFile> {
        let link = self.link.lock().expect("nothing panics with the lock held");
        link.send(&(kind, id), &[])?;
        let (answer, mut files) = link.receive::<Answer>()?;
        match answer.map_err(|why| anyhow!(why))? {
            Some(path) => Ok(NamedFile::open(path)?),
            None => Ok(NamedFile::without_path(files.pop().context("no file came")?.into())),
        }
    }
}

impl Drop for Debuginfod {
    /// A cache that is not kept is gone by the time that we exit.
    fn drop(&mut self) {
        let _ = self.link.get_mut().map(|link| link.close_and_wait(Duration::from_secs(10)));
    }
}

/// Answers once when it is ready, and then once for each request, until the link is closed.
fn serve(link: &Link) -> Result<()> {
    let is_plain_root = Uid::effective().is_root() && User::invoking().is_none();
    if is_plain_root {
        Rights::of_nobody().assume().context("--debuginfod cannot become the user nobody")?;
    }
    crate::privilege::give_up()?;
    // `nobody` has no home.
    let cache = is_plain_root.then(tempfile::tempdir).transpose().context("cannot make a cache for --debuginfod")?;
    let run = |arguments: &[&str]| {
        let mut command = Command::new(PROGRAM);
        command.envs(User::invoking().into_iter().flat_map(|user| user.environment.clone()));
        command.envs(cache.as_ref().map(|cache| ("DEBUGINFOD_CACHE_PATH", cache.path())));
        command.args(arguments).stdin(Stdio::null()).output()
    };
    run(&["--version"])
        .with_context(|| format!("--debuginfod cannot run {PROGRAM}; install the debuginfod package"))?;
    link.send(&Answer::Ok(None), &[])?;
    while let Ok(((kind, id), _)) = link.receive::<(String, BuildId)>() {
        let found = run(&[&kind, &id.to_string()]).and_then(|output| {
            if !output.status.success() {
                return Err(io::Error::other(printable(output.stderr.trim_ascii())));
            }
            let path = PathBuf::from(OsStr::from_bytes(output.stdout.trim_ascii_end()));
            Ok((File::open(&path)?, Some(path).filter(|path| !is_plain_root && path.to_str().is_some())))
        });
        match found {
            Ok((file, path)) => link.send(&Answer::Ok(path), &[file.as_fd()])?,
            Err(error) => link.send(&Answer::Err(error.to_string()), &[])?,
        }
    }
    Ok(())
}

impl Fetcher for Debuginfod {
    fn fetch(&self, kind: &str, id: BuildId, object: &Path) -> Option<NamedFile> {
        let tell =
            |why: &anyhow::Error| say(format_args!("debuginfod gave no {kind} for {}: {why}", printable_path(object)));
        self.ask(kind, id).inspect_err(tell).ok()
    }
}
