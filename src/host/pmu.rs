//! The kernel's Intel PT driver, as sysfs describes it.

use std::path::Path;

use super::Host;
use crate::pt::clock::Rates;
use crate::pt::config::Caps;

pub const PMU_PATH: &str = "sys/bus/event_source/devices/intel_pt";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pmu {
    /// The value for `perf_event_attr.type`, which is assigned at boot.
    pub kind: u32,
    pub caps: Caps,
    pub rates: Rates,
}

impl Pmu {
    /// For a recording that has no trace. Any type will do that the kernel's fixed ones do not use.
    pub fn absent() -> Pmu {
        Pmu { kind: 8, caps: Caps(Default::default()), rates: Rates::default() }
    }
}

impl Host {
    pub fn pmu(&self) -> Option<Pmu> {
        let read = |name: &str| self.read(Path::new(PMU_PATH).join(name));
        let cap = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let value = u64::from_str_radix(&read(&format!("caps/{name}"))?, 16).ok()?;
            Some((name, value))
        };
        let entries = self.path(PMU_PATH).join("caps").read_dir().into_iter().flatten().flatten();
        let ratio = read("tsc_art_ratio").and_then(|text| {
            let (numerator, denominator) = text.split_once(':')?;
            Some((numerator.parse().ok()?, denominator.parse().ok()?))
        });
        let max_nonturbo_ratio = read("max_nonturbo_ratio").and_then(|text| text.parse().ok());
        Some(Pmu {
            kind: read("type")?.parse().ok()?,
            caps: Caps(entries.filter_map(cap).collect()),
            rates: Rates {
                tsc_per_ctc: ratio.unwrap_or_default(),
                max_nonturbo_ratio: max_nonturbo_ratio.unwrap_or(0),
            },
        })
    }
}
