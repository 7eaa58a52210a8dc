//! Keeps track of a launched command's processes, to name those that outlive it.

use std::collections::BTreeSet;

use crate::capture::synthesize;
use crate::stream::{Gap, Record, SidebandKind, printable};
use crate::units::{Pid, Thread, Tid};

/// A gap names no more.
const MAX_NAMED: usize = 5;

/// The processes that have been forked, less some that have exited.
#[derive(Debug, Default)]
pub struct Descendants {
    threads: BTreeSet<Thread>,
    /// How many there were after the last search for those that have exited.
    checked: usize,
}

impl Descendants {
    /// EXIT records are of no use here: a round has them in no order with the FORK records of other CPUs.
    pub fn observe(&mut self, round: &[Record]) {
        for sideband in round.iter().filter_map(Record::sideband) {
            match sideband.kind {
                SidebandKind::Fork { child, existing: false, .. } => self.threads.insert(child),
                // A thread takes a while from this record until /proc shows that it has exited.
                SidebandKind::Exit(thread) => self.threads.remove(&thread),
                _ => continue,
            };
        }
        if self.threads.len() > 2 * self.checked + 64 {
            self.drop_exited();
        }
    }

    fn drop_exited(&mut self) {
        self.threads.retain(|thread| !synthesize::has_exited(thread.pid));
        self.checked = self.threads.len();
    }

    /// That of the processes which still run, if any do.
    pub fn gap(mut self) -> Option<Gap> {
        self.drop_exited();
        let pids = BTreeSet::from_iter(self.threads.iter().map(|thread| thread.pid));
        let describe = |pid: &Pid| format!("{} (pid {pid})", printable(&synthesize::name_of(Tid(pid.0))));
        let mut names: Vec<String> = pids.iter().take(MAX_NAMED).map(describe).collect();
        names.extend((pids.len() > MAX_NAMED).then(|| format!("{} more", pids.len() - MAX_NAMED)));
        let only = pids.first().copied().filter(|_| pids.len() == 1);
        (!names.is_empty()).then(|| Gap { pid: only, ..Gap::outlived_command(&names.join(", ")) })
    }
}
