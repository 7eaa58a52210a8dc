//! Whose root directory and rights to use for a path that comes from the traced side.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::Scope;
use crate::privilege::{Lookup, Root};
use crate::stream::{Resolver, Unavailable};
use crate::units::{Pid, Thread, Tid};

/// Opens the paths that a process or one of its files names.
#[derive(Clone, Debug)]
pub struct Beneath {
    pub root: Arc<Root>,
    pub lookup: Lookup,
}

impl Resolver for Beneath {
    fn open(&self, path: &Path) -> Result<File, Unavailable> {
        Ok(self.root.open(&self.root.inside(path), self.lookup)?.file)
    }
}

/// `None` if the process of `thread` has exited. That thread alone may have.
pub fn root_of(thread: Thread) -> Option<Arc<Root>> {
    Root::of(thread.tid).or_else(|_| Root::of(Tid(thread.pid.0))).ok().map(Arc::new)
}

/// The roots of what the command line names. They stand in for that of a process which exits before it is looked at.
///
/// `command` is the launched one, unless that is to run as the user that we are.
pub fn of_target(scope: &Scope, command: Option<Pid>) -> Vec<Arc<Root>> {
    let roots = match scope {
        Scope::Command => vec![command.map_or_else(Root::own, |pid| Root::of(Tid(pid.0)))],
        Scope::Processes(pids) => pids.iter().map(|pid| Root::of(Tid(pid.0))).collect(),
        Scope::Threads(tids) => tids.iter().copied().map(Root::of).collect(),
        Scope::Cpus(_) => vec![Root::of_broker()],
    };
    roots.into_iter().flatten().map(Arc::new).collect()
}
