//! The user on whose behalf ptscope runs under sudo.

use std::ffi::CString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, getgrouplist, setfsgid, setfsuid};

use super::synthesize::status_field;
use super::sys::set_thread_groups;
use crate::stage;
use crate::units::Tid;

const NOBODY: u32 = 65534;

#[derive(Clone, Debug)]
pub struct User {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    pub(super) groups: Vec<Gid>,
    /// `HOME`, `USER` and `LOGNAME`, which sudo has set to root's.
    pub(super) environment: Vec<(&'static str, std::ffi::OsString)>,
}

impl User {
    /// `None` unless we are root by way of another user's sudo.
    pub fn invoking() -> Option<User> {
        let id = |name: &str| std::env::var(name).ok()?.parse::<u32>().ok();
        let uid = Uid::from_raw(id("SUDO_UID").filter(|&uid| uid != 0 && Uid::effective().is_root())?);
        let account = nix::unistd::User::from_uid(uid).ok().flatten();
        let gid = id("SUDO_GID").map(Gid::from_raw).or(account.as_ref().map(|account| account.gid));
        let gid = gid.unwrap_or(Gid::from_raw(uid.as_raw()));
        let groups =
            account.as_ref().and_then(|account| getgrouplist(&CString::new(account.name.as_str()).ok()?, gid).ok());
        let environment = account.map_or_else(Vec::new, |account| {
            vec![("HOME", account.dir.into()), ("USER", account.name.clone().into()), ("LOGNAME", account.name.into())]
        });
        Some(User { uid, gid, groups: groups.unwrap_or_else(|| vec![gid]), environment })
    }

    /// The user with whose rights to open files that `tid` names: its owner, or `nobody` if it has exited.
    /// `None` if our own rights will do, because we are not root or it is.
    pub(super) fn behind(tid: Tid) -> Option<User> {
        if !Uid::effective().is_root() {
            return None;
        }
        let ids = |label: &str| -> Vec<u32> {
            status_field(tid, label).unwrap_or_default().split_whitespace().filter_map(|id| id.parse().ok()).collect()
        };
        // The last of each line is the id that the file system checks.
        let uid = ids("Uid:").last().copied().unwrap_or(NOBODY);
        let gid = ids("Gid:").last().copied().unwrap_or(NOBODY);
        let groups = ids("Groups:").into_iter().map(Gid::from_raw).collect();
        (uid != 0).then(|| User { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups, environment: Vec::new() })
    }

    pub fn nobody_if_root() -> Option<User> {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        Uid::effective().is_root().then(|| User { uid, gid, groups: Vec::new(), environment: Vec::new() })
    }

    /// Makes `command` run as this user, without any further groups.
    pub fn apply_to(&self, command: &mut Command) {
        command.uid(self.uid.as_raw()).gid(self.gid.as_raw()).envs(self.environment.iter().cloned());
    }

    pub fn give(&self, path: &Path) -> std::io::Result<()> {
        std::os::unix::fs::chown(path, Some(self.uid.as_raw()), Some(self.gid.as_raw()))
    }

    /// That of the user on whose behalf we run.
    fn home() -> Option<PathBuf> {
        let home = User::invoking().and_then(|user| Some(user.environment.into_iter().next()?.1.into()));
        home.or_else(std::env::home_dir)
    }

    /// That user's build-id cache.
    pub fn cache() -> Option<PathBuf> {
        Some(User::home()?.join(".debug"))
    }

    /// Where debuginfod's clients keep what they have fetched for that user.
    pub fn debuginfod_caches() -> Vec<PathBuf> {
        let variable = |name| std::env::var_os(name).map(PathBuf::from);
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(User::home()?.join(".cache")));
        let older = User::home().map(|home| home.join(".debuginfod_client_cache"));
        let all = [variable("DEBUGINFOD_CACHE_PATH"), older, caches.map(|caches| caches.join("debuginfod_client"))];
        all.into_iter().flatten().collect()
    }

    /// Runs `work` on a thread that has the file access rights of `user`. Threads that `work` starts inherit them.
    pub fn act<T: Send>(user: Option<&User>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(user) = user else { return work() };
        let as_user = || {
            set_thread_groups(&user.groups).with_context(|| format!("cannot act as user {}", user.uid))?;
            setfsgid(user.gid);
            setfsuid(user.uid);
            // setfsuid reports no failure. It returns the previous id, so a second call shows whether the first worked.
            anyhow::ensure!(setfsuid(user.uid) == user.uid, "cannot act as user {}", user.uid);
            work()
        };
        std::thread::scope(|scope| stage::outcome(scope.spawn(as_user).join()))
    }
}
