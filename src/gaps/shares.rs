//! Divides the target's time among what was decoded and the causes of gaps.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use crate::stream::{Cause, Gap};
use crate::units::Nanos;

/// A part of a whole. In JSON it is a number from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share {
    billionths: u32,
}

impl Share {
    const WHOLE: u64 = 1_000_000_000;

    /// From 0 to 1.
    pub fn fraction(self) -> f64 {
        f64::from(self.billionths) / Share::WHOLE as f64
    }
}

impl Serialize for Share {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.fraction())
    }
}

/// The parts of the target's time, in units that add up to a given whole.
#[derive(Debug, PartialEq, Eq)]
pub struct Shares {
    /// Less than the whole if there is any gap at all.
    pub covered: u64,
    pub lost: BTreeMap<Cause, u64>,
}

impl Shares {
    /// `None` unless the target's time and the length of every gap are known.
    pub fn of(gaps: &[Gap], target: Option<Nanos>, whole: u64) -> Option<Shares> {
        let mut times = BTreeMap::<Cause, u128>::new();
        for gap in gaps {
            *times.entry(gap.cause).or_default() += u128::from(gap.target_time()?.0);
        }
        // Gaps of different causes can overlap, and then add up to more than there was.
        let all_lost: u128 = times.values().sum();
        let target = u128::from(target?.0).max(all_lost).max(1);
        let scale = |time: u128| (time * u128::from(whole) / target) as u64;
        let covered = scale(target - all_lost).min(whole - u64::from(!gaps.is_empty()));
        let mut lost: BTreeMap<Cause, u64> = times.iter().map(|(&cause, &time)| (cause, scale(time))).collect();
        // What rounding leaves over goes to the largest cause.
        let rest = (whole - covered).saturating_sub(lost.values().sum());
        if let Some((cause, _)) = times.iter().max_by_key(|(_, time)| **time) {
            *lost.entry(*cause).or_default() += rest;
        }
        Some(Shares { covered, lost })
    }

    /// The share of the target's time that lies in no gap.
    pub fn covered(gaps: &[Gap], target: Option<Nanos>) -> Option<Share> {
        Shares::of(gaps, target, Share::WHOLE).map(|shares| Share { billionths: shares.covered as u32 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn per_mille(lengths: &[(Cause, u64)], target: u64) -> (u64, Vec<u64>) {
        let gap = |&(cause, length)| Gap::new(cause, "", "").during(Some(Nanos(0)), Some(Nanos(length)));
        let gaps: Vec<Gap> = lengths.iter().map(gap).collect();
        let shares = Shares::of(&gaps, Some(Nanos(target)), 1000).unwrap();
        (shares.covered, shares.lost.into_values().collect())
    }

    #[test]
    fn the_parts_always_add_up_to_the_whole() {
        assert_eq!(per_mille(&[], 5), (1000, vec![]));
        assert_eq!(per_mille(&[(Cause::Vmx, 100), (Cause::Overflow, 101)], 301), (332, vec![332, 336]));
        assert_eq!(per_mille(&[(Cause::BufferFull, 0)], 300), (999, vec![1]));
        assert_eq!(per_mille(&[(Cause::Vmx, 300), (Cause::Skipped, 100)], 300), (0, vec![750, 250]));
    }

    #[test]
    fn a_gap_of_unknown_length_leaves_the_shares_unknown() {
        assert_eq!(Shares::covered(&[Gap::buffer_full()], Some(Nanos(5))), None);
    }
}
