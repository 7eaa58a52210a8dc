//! The faults of particular processors that show in their traces. The names are Intel's.

/// Each is set if the processor has that erratum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Errata {
    /// A PSB+ just before a TIP.PGE holds a FUP, as if tracing were on.
    pub bdm70: bool,
    /// The branch before a transaction's abort may be reported wrongly.
    pub bdm64: bool,
    /// An OVF may take the place of all but the first byte of a CYC.
    pub skd007: bool,
    /// The FUP after an OVF may be missing.
    pub skd010: bool,
    /// A VM entry that ends the trace looks like an interrupt before it.
    pub skd022: bool,
    /// The TIP.PGD of a direct branch out of a filter's range may lack its IP.
    pub skl014: bool,
    /// In a guest, a TMA is garbled and followed by a stray byte.
    pub skz84: bool,
    /// An OVF may be followed by a FUP though tracing is off.
    pub apl12: bool,
    /// A FUP may name the instruction after the indirect branch that it means.
    pub late_fup: bool,
}

impl Errata {
    /// Two errata need no flag. SKL168 spoils only the calibration of CYC, which we do not use. APL11 only adds a
    /// TIP.PGD while tracing is off.
    pub fn of(family: u64, model: u64) -> Errata {
        let is = |models: &[u64]| family == 6 && models.contains(&model);
        let broadwell = is(&[0x3d, 0x47, 0x4f, 0x56]);
        let skylake = is(&[0x4e, 0x5e, 0x8e, 0x9e, 0xa5, 0xa6]);
        let early_server = is(&[0x55, 0x6a, 0x6c]);
        let late_server = is(&[0x8f, 0xcf, 0xad, 0xae]) || (family, model) == (0x13, 1);
        let ice_lake = is(&[0x66, 0x7d, 0x7e, 0x8c, 0x8d, 0xa7, 0xa8]);
        let hybrid = is(&[0x97, 0x9a, 0xba, 0xb7, 0xbf, 0xc5, 0xc6, 0xb5, 0xaa, 0xac, 0xbd, 0xcc, 0xd5])
            || matches!((family, model), (0x12, 1 | 3));
        let since_skylake = skylake || early_server || late_server || ice_lake || hybrid;
        Errata {
            bdm70: broadwell || since_skylake,
            bdm64: broadwell,
            skd007: skylake,
            skd010: skylake,
            skd022: since_skylake,
            skl014: skylake || early_server || ice_lake,
            skz84: early_server || late_server,
            apl12: is(&[0x5c, 0x5f]),
            late_fup: is(&[0x5c]),
        }
    }

    /// Of the processor that perf calls `id`, such as `GenuineIntel,6,85,4`; none if it is not known.
    pub fn of_cpu_id(id: &str) -> Errata {
        let mut numbers = id.split([',', '-']).skip(1).map_while(|number| number.parse().ok());
        numbers.next().zip(numbers.next()).map_or_else(Errata::default, |(family, model)| Errata::of(family, model))
    }
}
