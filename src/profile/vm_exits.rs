//! Charges a guest's functions with their VM exits, and with the time until the next entry.

use rustc_hash::FxHashMap;

use super::table::Key;
use crate::code::FunctionId;
use crate::flow::{Arrival, Opening};
use crate::stacks::{LostFrames, TaskId};
use crate::units::{Ticks, Tsc};

/// The VM exits of one guest function.
#[derive(Clone, Copy, Debug, Default)]
pub struct VmExits {
    pub count: u64,
    /// From each exit to the next entry.
    pub time: Ticks,
}

#[derive(Clone, Copy, Debug)]
enum Vcpu {
    /// Its guest was last seen running this function.
    InGuest(Key),
    /// Its guest has exited from that function at that time.
    InHost(Key, Tsc),
}

/// Observes the runs of the threads that run a vCPU.
#[derive(Debug, Default)]
pub struct VmExitCounter {
    vcpus: FxHashMap<TaskId, Vcpu>,
    pub exits: FxHashMap<Key, VmExits>,
}

impl VmExitCounter {
    /// `last` is the function in which the run has ended, if its thread is selected.
    #[inline]
    pub fn add_run(&mut self, opening: &Opening, last: Option<FunctionId>, is_in_window: bool) {
        if opening.guest.is_none() && self.vcpus.is_empty() {
            return;
        }
        let (id, time) = (TaskId::new(opening.thread, opening.cpu), opening.stamp.time);
        let next = match (self.vcpus.remove(&id), opening.guest) {
            (before, Some(_)) => {
                if let Some(Vcpu::InHost(function, since)) = before {
                    self.exits.entry(function).or_default().time +=
                        Ticks::between(Some(since), time).unwrap_or_default();
                }
                last.map(|function| Vcpu::InGuest((function, Some(opening.thread.pid))))
            }
            (Some(Vcpu::InGuest(function)), None) if opening.how == Arrival::VmExit && is_in_window => {
                self.exits.entry(function).or_default().count += 1;
                time.map(|time| Vcpu::InHost(function, time))
            }
            (before, None) => before.filter(|before| matches!(before, Vcpu::InHost(..))),
        };
        self.vcpus.extend(next.map(|next| (id, next)));
    }

    /// `part` of the flow of task `id` is missing from `time` on. If that is its guest's, the guest has been entered.
    pub fn lose(&mut self, id: TaskId, part: LostFrames, time: Tsc) {
        if let (Some(Vcpu::InHost(function, since)), LostFrames::Guest(_)) = (self.vcpus.remove(&id), part) {
            self.exits.entry(function).or_default().time += time - since;
        }
    }
}
