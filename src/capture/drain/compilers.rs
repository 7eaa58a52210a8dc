//! Says when the target is likely to map code that only its memory holds.
//!
//! A mapping's record wakes nobody, and such code is lost if its process ends before the next pass.

use std::time::{Duration, Instant};

use crate::stream::{Map, Record, SidebandKind};

/// For how long a sign of new code counts.
const SIGN_LIFETIME: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub struct Compilers {
    latest_sign: Option<Instant>,
}

impl Compilers {
    /// A compiler that has mapped code tends to map more. So does its forked child: CPython's does at once.
    pub fn observe(&mut self, round: &[Record], now: Instant) {
        for sideband in round.iter().filter_map(Record::sideband) {
            let is_sign = match &sideband.kind {
                SidebandKind::Map(map) => map.path.as_os_str() == Map::ANONYMOUS,
                SidebandKind::Fork { child, parent, .. } => self.latest_sign.is_some() && child.pid != parent.pid,
                _ => false,
            };
            if is_sign {
                self.latest_sign = Some(now);
            }
        }
    }

    pub fn are_busy(&self, now: Instant) -> bool {
        self.latest_sign.is_some_and(|sign| now < sign + SIGN_LIFETIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::{Code, Memory, Sideband};
    use crate::units::{Address, Nanos, Pid, Thread};

    fn round(kind: SidebandKind) -> [Record; 1] {
        [Record::Sideband(Sideband { time: Nanos(1), cpu: None, thread: Thread::leader(Pid(1)), kind })]
    }

    #[test]
    fn a_fork_is_a_sign_only_once_code_has_been_generated() {
        let [parent, child] = [1, 2].map(|pid| Thread::leader(Pid(pid)));
        let fork = round(SidebandKind::Fork { child, parent, existing: false });
        let code = Code::of_memory(Map::ANONYMOUS.into(), Memory::of(vec![0xc3]));
        let map = round(SidebandKind::Map(Map::of(&code, parent, Address(0x1000), 1).into()));
        let (mut compilers, mut now) = (Compilers::default(), Instant::now());
        let rounds: [&[Record]; 4] = [&fork, &map, &[], &fork];
        let busy = rounds.map(|round| {
            now += SIGN_LIFETIME;
            compilers.observe(round, now);
            compilers.are_busy(now)
        });
        assert_eq!(busy, [false, true, false, true]);
    }
}
