//! The parts of perf.data that the writer and the reader share.

use std::path::PathBuf;

use crate::pt::clock::{Conversion, Rates};
use crate::pt::config::{Filter, Term};
use crate::stream::bytes::{Fields, Put};
use crate::stream::{BuildId, Setup, Switches, TraceMode};

/// The names in a recording's directory.
pub const DATA_FILE: &str = "data";
pub const CODE_DIR: &str = "buildid";
pub const KERNEL_DIR: &str = "kcore_dir";
/// Holds a copy of a guest's kernel for each hypervisor's pid, and one called `ANY_GUEST`.
pub const GUESTS_DIR: &str = "guests";
pub const ANY_GUEST: &str = "any";
pub const RUNTIME_CODE_FILE: &str = "late-code";
/// Holds a guest's side-band for each hypervisor's pid. Each is a recording without a trace.
pub const GUEST_SIDEBAND_DIR: &str = "guest-sideband";
/// All that a recording may hold.
pub const RECORDING_PARTS: [&str; 6] =
    [DATA_FILE, CODE_DIR, KERNEL_DIR, GUESTS_DIR, GUEST_SIDEBAND_DIR, RUNTIME_CODE_FILE];

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const HEADER_SIZE: u64 = 104;

/// Types from here on are perf's own, and have no trailer.
pub const FIRST_USER_RECORD: u32 = 64;
pub const RECORD_ATTR: u32 = 64;
/// A retired type that perf passes over, which carries a `PtscopeRecord`.
pub const RECORD_PTSCOPE: u32 = 65;
pub const RECORD_TRACING_DATA: u32 = 66;
pub const RECORD_BUILD_ID: u32 = 67;
pub const RECORD_FINISHED_ROUND: u32 = 68;
pub const RECORD_ID_INDEX: u32 = 69;
pub const RECORD_AUXTRACE_INFO: u32 = 70;
pub const RECORD_AUXTRACE: u32 = 71;
pub const RECORD_TIME_CONV: u32 = 79;
pub const RECORD_FEATURE: u32 = 80;
pub const RECORD_COMPRESSED: u32 = 81;
/// perf's `COMPRESSED2`, which starts with its size without padding.
pub const RECORD_COMPRESSED_PADDED: u32 = 83;

pub fn record_name(kind: u32) -> &'static str {
    const KERNEL: &str = "? MMAP LOST COMM EXIT THROTTLE UNTHROTTLE FORK READ SAMPLE MMAP2 AUX ITRACE_START LOST_SAMPLES SWITCH \
        SWITCH_CPU_WIDE NAMESPACES KSYMBOL BPF_EVENT CGROUP TEXT_POKE AUX_OUTPUT_HW_ID";
    const USER: &str = "ATTR PTSCOPE TRACING_DATA BUILD_ID FINISHED_ROUND ID_INDEX AUXTRACE_INFO AUXTRACE AUXTRACE_ERROR \
        THREAD_MAP CPU_MAP STAT_CONFIG STAT STAT_ROUND EVENT_UPDATE TIME_CONV FEATURE COMPRESSED FINISHED_INIT COMPRESSED2";
    let (names, index) = kind.checked_sub(FIRST_USER_RECORD).map_or((KERNEL, kind), |index| (USER, index));
    names.split(' ').nth(index as usize).unwrap_or("?")
}

pub const FEATURE_BUILD_ID: u32 = 2;
pub const FEATURE_HOSTNAME: u32 = 3;
pub const FEATURE_OS_RELEASE: u32 = 4;
pub const FEATURE_VERSION: u32 = 5;
pub const FEATURE_ARCH: u32 = 6;
pub const FEATURE_CPU_COUNT: u32 = 7;
pub const FEATURE_CPU_NAME: u32 = 8;
pub const FEATURE_CPU_ID: u32 = 9;
pub const FEATURE_COMMAND_LINE: u32 = 11;
pub const FEATURE_EVENTS: u32 = 12;
pub const FEATURE_PMUS: u32 = 16;
pub const FEATURE_AUXTRACE: u32 = 18;

/// In a build-id entry's `misc`: the byte after the id holds its length.
pub const BUILD_ID_HAS_LENGTH: u16 = 0x8000;

const AUXTRACE_INTEL_PT: u32 = 1;

/// Where a build-id cache keeps the object with `id`: a directory with `elf` or `vdso`, and perhaps `debug`. In the
/// cache of an old perf, it is the file itself.
pub fn cache_path(id: BuildId) -> PathBuf {
    let hex = id.to_string();
    [".build-id", &hex[..2], &hex[2..]].iter().collect()
}

/// The body of the AUXTRACE_INFO record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceInfo {
    pub pmu_type: u32,
    pub conversion: Option<Conversion>,
    pub switches: Switches,
    pub per_cpu: bool,
    pub rates: Rates,
    pub is_snapshot: bool,
    pub filters: Vec<Filter>,
}

impl TraceInfo {
    pub fn of(setup: &Setup) -> TraceInfo {
        let &Setup { pmu_type, conversion, switches, per_cpu, rates, .. } = setup;
        TraceInfo {
            pmu_type,
            conversion,
            switches,
            per_cpu,
            rates,
            is_snapshot: setup.mode == TraceMode::Snapshots,
            filters: setup.filters.clone(),
        }
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        let [shift, mult, zero] = self.conversion.map_or([0; 3], Conversion::parts);
        let switches = match self.switches {
            Switches::None => 0,
            Switches::PerTask => 2,
            Switches::CpuWide => 3,
        };
        let (numerator, denominator) = self.rates.tsc_per_ctc;
        out.u32(AUXTRACE_INTEL_PT).u32(0).u64(self.pmu_type.into());
        out.u64(shift).u64(mult).u64(zero).u64(self.conversion.is_some().into());
        out.u64(Term::TSC.mask()).u64(Term::NORETCOMP.mask());
        out.u64(switches).u64(self.is_snapshot.into()).u64(self.per_cpu.into());
        out.u64(Term::MTC.mask()).u64(Term::MTC_PERIOD.mask()).u64(numerator.into()).u64(denominator.into());
        let filters = Filter::notation(&self.filters);
        out.u64(Term::CYC.mask()).u64(self.rates.max_nonturbo_ratio.into()).u64(filters.len() as u64);
        if !filters.is_empty() {
            out.text(filters.as_bytes());
        }
        // No event trace is claimed.
        out.u64(0);
    }

    /// `None` for another kind of trace. Older files have fewer words; the rest read as zero.
    pub fn decode(body: &[u8]) -> Option<TraceInfo> {
        let mut fields = Fields(body);
        if fields.u64()? as u32 != AUXTRACE_INTEL_PT {
            return None;
        }
        // The indices are perf's `INTEL_PT_PMU_TYPE` and so on, in the order in which `encode` writes the words.
        let word: [u64; 17] = std::array::from_fn(|_| fields.u64().unwrap_or(0));
        Some(TraceInfo {
            pmu_type: word[0] as u32,
            conversion: Conversion::new(word[1], word[2], word[3]).filter(|_| word[4] != 0),
            switches: match word[7] {
                2 => Switches::PerTask,
                3 => Switches::CpuWide,
                _ => Switches::None,
            },
            is_snapshot: word[8] != 0,
            filters: Filter::parse_all(&String::from_utf8_lossy(fields.take(word[16] as usize).unwrap_or_default())),
            per_cpu: word[9] != 0,
            rates: Rates { tsc_per_ctc: (word[12] as u32, word[13] as u32), max_nonturbo_ratio: word[15] as u8 },
        })
    }
}
