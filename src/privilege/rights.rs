//! The credentials by which the kernel decides who may open a file.

use std::fs::File;
use std::io;

use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};

const NOBODY: u32 = 65534;

#[derive(Debug)]
pub struct Rights {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub(super) capabilities: CapabilitySet,
    /// The user namespace in which the capabilities count, unless that is ours.
    pub(super) namespace: Option<File>,
}

impl Rights {
    /// Without any capability.
    pub(super) fn of_user(uid: u32, gid: u32, groups: Vec<u32>) -> Rights {
        Rights { uid, gid, groups, capabilities: CapabilitySet::empty(), namespace: None }
    }

    pub fn of_nobody() -> Rights {
        Rights::of_user(NOBODY, NOBODY, Vec::new())
    }

    pub(super) fn is_privileged(&self) -> bool {
        self.uid == 0 || !self.capabilities.is_empty()
    }

    /// Gives the calling thread these rights and no others, for good. Threads that it starts inherit them.
    ///
    /// No other process can then attach to ours or take its descriptors, unless it has `CAP_SYS_PTRACE`.
    pub fn assume(&self) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        // Setting the groups takes a capability even if they stay the same.
        if !nix::unistd::getgroups()?.iter().map(|gid| gid.as_raw()).eq(self.groups.iter().copied()) {
            thread::set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        }
        thread::set_thread_res_gid(gid, gid, gid)?;
        // A change of the effective id resets the dumpable flag to `fs.suid_dumpable`. The saved id keeps the user's
        // other processes out until that flag is clear.
        prctl::set_keepcaps(true)?;
        thread::set_thread_res_uid(uid, uid, None)?;
        prctl::set_dumpable(false)?;
        thread::set_thread_res_uid(None, None, uid)?;
        if let Some(namespace) = &self.namespace {
            keep_capabilities(CapabilitySet::SYS_ADMIN)?;
            setns(namespace, CloneFlags::CLONE_NEWUSER)?;
        }
        keep_capabilities(self.capabilities & (CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH))?;
        prctl::set_dumpable(false)?;
        // Without this, an exec would give uid 0 its capabilities back, and a setuid program would work.
        Ok(prctl::set_no_new_privs()?)
    }
}

fn keep_capabilities(wanted: CapabilitySet) -> io::Result<()> {
    let kept = thread::capabilities(None)?.permitted & wanted;
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}
