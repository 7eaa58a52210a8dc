//! The user on whose behalf ptscope runs under sudo, and becoming that user.

use std::ffi::{CString, OsString};
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, getgrouplist, getgroups};
use rustix::thread::{CapabilitySet, capabilities, remove_capability_from_bounding_set};

use super::rights::Rights;

#[derive(Debug)]
pub struct User {
    pub rights: Rights,
    /// `HOME`, `USER` and `LOGNAME`, which sudo has set to root's.
    pub environment: Vec<(&'static str, OsString)>,
}

impl User {
    /// `None` unless we were started as root by another user's sudo.
    pub fn invoking() -> Option<&'static User> {
        // `give_up` asks first, while we are still root.
        static INVOKING: LazyLock<Option<User>> = LazyLock::new(User::of_sudo);
        INVOKING.as_ref()
    }

    fn of_sudo() -> Option<User> {
        // To the kernel, the highest id means "leave it as it is".
        let id = |name: &str| std::env::var(name).ok()?.parse::<u32>().ok().filter(|&id| id != u32::MAX);
        let uid = id("SUDO_UID").filter(|&uid| uid != 0 && Uid::effective().is_root())?;
        let account = nix::unistd::User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let gid = id("SUDO_GID").or(account.as_ref().map(|account| account.gid.as_raw())).unwrap_or(uid);
        let groups = account
            .as_ref()
            .and_then(|account| getgrouplist(&CString::new(account.name.as_str()).ok()?, Gid::from_raw(gid)).ok());
        let groups = groups.map_or_else(|| vec![gid], |groups| groups.into_iter().map(Gid::as_raw).collect());
        let environment = account.map_or_else(Vec::new, |account| {
            vec![("HOME", account.dir.into()), ("USER", account.name.clone().into()), ("LOGNAME", account.name.into())]
        });
        Some(User { rights: Rights::of_user(uid, gid, groups), environment })
    }

    /// Who writes our files, for a message that asks for another place.
    pub fn writer() -> String {
        User::invoking().map_or("you".to_owned(), |user| format!("user {}, who ran sudo,", user.rights.uid))
    }

    /// That of the user on whose behalf we run.
    fn home() -> Option<PathBuf> {
        let home = User::invoking().and_then(|user| Some(user.environment.first()?.1.clone().into()));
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
}

/// Whether the calling thread has any privilege to give up.
pub fn is_privileged() -> bool {
    let has_capabilities = capabilities(None).is_ok_and(|sets| !sets.permitted.is_empty());
    (User::invoking().is_some() && Uid::effective().is_root()) || has_capabilities
}

/// Makes the calling thread the invoking user's, or else leaves its ids as they are. Either way it loses every
/// capability, for good.
pub fn give_up() -> Result<()> {
    if !is_privileged() {
        return Ok(());
    }
    empty_bounding_set();
    match User::invoking() {
        Some(User { rights, .. }) => rights
            .assume()
            .with_context(|| format!("cannot become user {}, who ran sudo; unset SUDO_UID to stay user 0", rights.uid)),
        None => {
            let groups = getgroups()?.into_iter().map(Gid::as_raw).collect();
            let same = Rights::of_user(Uid::effective().as_raw(), Gid::effective().as_raw(), groups);
            same.assume().context("cannot give up the capabilities; allow capset and prctl in this sandbox")
        }
    }
}

/// The same for a process that listens on a port, and so must not even keep user id 0. Without sudo it becomes nobody.
pub fn give_up_user_zero() -> Result<()> {
    if User::invoking().is_some() || !Uid::effective().is_root() {
        return give_up();
    }
    empty_bounding_set();
    Rights::of_nobody()
        .assume()
        .context("cannot become the user nobody, and will not serve as root; run it as another user")
}

/// This takes CAP_SETPCAP. Without that, `no_new_privs` alone keeps the capabilities from coming back.
fn empty_bounding_set() {
    CapabilitySet::all().iter().for_each(|capability| _ = remove_capability_from_bounding_set(capability));
}
