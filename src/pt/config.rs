//! The settings of the trace unit: perf's terms, their bits, and what a processor allows.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use crate::units::parse_number;

/// What a processor's trace unit can do. The names are those of the files under `caps/` in sysfs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Caps(pub std::collections::BTreeMap<String, u64>);

impl Caps {
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// The values that the bitmap called `name` allows.
    pub fn values(&self, name: &str) -> Vec<u64> {
        (0..16).filter(|bit| self.get(name) >> bit & 1 != 0).collect()
    }
}

/// One field of `perf_event_attr.config`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub name: &'static str,
    shift: u32,
    width: u32,
    /// The capability that a value other than zero needs.
    needs: Option<&'static str>,
    /// The capability that lists the valid values.
    choices: Option<&'static str>,
}

impl Term {
    pub const PT: Term = Term::flag("pt", 0, None);
    pub const CYC: Term = Term::flag("cyc", 1, Some("psb_cyc"));
    pub const FUP_ON_PTW: Term = Term::flag("fup_on_ptw", 5, Some("ptwrite"));
    pub const MTC: Term = Term::flag("mtc", 9, Some("mtc"));
    pub const TSC: Term = Term::flag("tsc", 10, None);
    pub const NORETCOMP: Term = Term::flag("noretcomp", 11, None);
    pub const PTW: Term = Term::flag("ptw", 12, Some("ptwrite"));
    pub const BRANCH: Term = Term::flag("branch", 13, None);
    pub const MTC_PERIOD: Term = Term::number("mtc_period", 14, "mtc", "mtc_periods");
    pub const CYC_THRESH: Term = Term::number("cyc_thresh", 19, "psb_cyc", "cycle_thresholds");
    pub const PSB_PERIOD: Term = Term::number("psb_period", 24, "psb_cyc", "psb_periods");
    pub const NOTNT: Term = Term::flag("notnt", 55, Some("tnt_disable"));

    pub const ALL: [Term; 14] = [
        Term::PT,
        Term::CYC,
        Term::flag("pwr_evt", 4, Some("power_event_trace")),
        Term::FUP_ON_PTW,
        Term::MTC,
        Term::TSC,
        Term::NORETCOMP,
        Term::PTW,
        Term::BRANCH,
        Term::MTC_PERIOD,
        Term::CYC_THRESH,
        Term::PSB_PERIOD,
        Term::flag("event", 31, Some("event_trace")),
        Term::NOTNT,
    ];

    const fn flag(name: &'static str, shift: u32, needs: Option<&'static str>) -> Term {
        Term { name, shift, width: 1, needs, choices: None }
    }

    const fn number(name: &'static str, shift: u32, needs: &'static str, choices: &'static str) -> Term {
        Term { name, shift, width: 4, needs: Some(needs), choices: Some(choices) }
    }

    fn max(self) -> u64 {
        (1 << self.width) - 1
    }

    pub fn mask(self) -> u64 {
        self.max() << self.shift
    }

    pub fn is_supported(self, caps: &Caps) -> bool {
        self.needs.is_none_or(|cap| caps.get(cap) != 0)
    }

    /// The values that a numeric term may take here; none for a flag.
    pub fn valid_values(self, caps: &Caps) -> Vec<u64> {
        self.choices.filter(|_| self.is_supported(caps)).map(|cap| caps.values(cap)).unwrap_or_default()
    }

    /// The highest valid value up to `limit`, or failing that the lowest valid one.
    fn best_up_to(self, limit: u64, caps: &Caps) -> u64 {
        let valid = self.valid_values(caps);
        valid.iter().rfind(|&&value| value <= limit).or(valid.first()).copied().unwrap_or(0)
    }
}

/// Why terms cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TermError {
    #[error("`{0}` is not a term of intel_pt; the terms are {all}", all = Term::ALL.map(|term| term.name).join(", "))]
    Unknown(String),
    #[error("`{name}` takes a number from 0 to {max}, not `{value}`")]
    OutOfRange { name: &'static str, value: String, max: u64 },
    #[error("`{0}` is not of the form intel_pt/TERMS/u; add --kernel to trace the kernel too")]
    Form(String),
    #[error("this processor does not support `{name}` (its `{cap}` capability is 0); leave the term out")]
    Unsupported { name: &'static str, cap: &'static str },
    #[error("this processor does not support `{name}={value}`; use one of {valid:?}")]
    Invalid { name: &'static str, value: u64, valid: Vec<u64> },
    #[error("`{0}` needs `{1}`; give both or neither")]
    Needs(&'static str, &'static str),
}

/// Terms as the user gave them, to be laid over the defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    values: Vec<(Term, u64)>,
    /// Whether perf's modifiers ask for the kernel too.
    pub kernel: bool,
}

impl FromStr for Terms {
    type Err = TermError;

    /// Reads `cyc,mtc_period=6`, or perf's whole `intel_pt/cyc/u`.
    fn from_str(text: &str) -> Result<Terms, TermError> {
        let (list, kernel) = match text.split('/').collect::<Vec<_>>()[..] {
            ["intel_pt"] => ("", false),
            [list] | ["intel_pt", list, "" | "u"] => (list, false),
            ["intel_pt", list, "uk" | "ku"] => (list, true),
            _ => return Err(TermError::Form(text.to_owned())),
        };
        let read = |item: &str| {
            let (name, value) = item.split_once('=').unwrap_or((item, "1"));
            let term = Term::ALL.into_iter().find(|term| term.name == name.trim());
            let term = term.ok_or_else(|| TermError::Unknown(name.to_owned()))?;
            match parse_number(value.trim()) {
                Some(number) if number <= term.max() => Ok((term, number)),
                _ => Err(TermError::OutOfRange { name: term.name, value: value.to_owned(), max: term.max() }),
            }
        };
        list.split(',')
            .filter(|item| !item.trim().is_empty())
            .map(read)
            .collect::<Result<_, _>>()
            .map(|values| Terms { values, kernel })
    }
}

/// A range of code to which the trace is limited.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// With a file, `range` holds offsets in it. Without one, it holds kernel addresses.
    pub path: Option<PathBuf>,
    pub range: Range<u64>,
}

impl Filter {
    /// Reads the kernel's notation, `filter 0x1000/0x20@/bin/ls`. Other kinds, such as `stop`, are ignored.
    pub fn parse_all(text: &str) -> Vec<Filter> {
        let words: Vec<&str> = text.split([' ', ',', '\n']).filter(|word| !word.is_empty()).collect();
        let parse = |word: &str| {
            let (range, path) = word.split_once('@').map_or((word, None), |(range, path)| (range, Some(path.into())));
            let (start, size) = range.split_once('/')?;
            let start = parse_number(start)?;
            Some(Filter { path, range: start..start.checked_add(parse_number(size)?)? })
        };
        words.windows(2).filter(|pair| pair[0] == "filter").filter_map(|pair| parse(pair[1])).collect()
    }

    pub fn notation(filters: &[Filter]) -> String {
        let one = |Filter { path, range }: &Filter| {
            let file = path.as_ref().map_or(String::new(), |path| format!("@{}", path.display()));
            format!("filter {:#x}/{:#x}{file}", range.start, range.end - range.start)
        };
        filters.iter().map(one).collect::<Vec<_>>().join(",")
    }
}

/// The value of `perf_event_attr.config`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config(pub u64);

impl Config {
    /// Branches and TSC packets, which every trace unit has.
    pub fn minimal() -> Config {
        Config(0).with(Term::PT, 1).with(Term::BRANCH, 1).with(Term::TSC, 1)
    }

    /// perf's defaults with `terms` laid over them, if the processor allows the result.
    pub fn choose(terms: &Terms, caps: &Caps, aux_size: usize) -> Result<Config, TermError> {
        const DEFAULT_PERIOD: u64 = 3;
        let mut config = Config::minimal();
        if Term::MTC.is_supported(caps) {
            // A small ring still has to hold a few PSBs, to start from after it has filled.
            let fitting = u64::from((aux_size / 4).max(1).ilog2().saturating_sub(11));
            config = config
                .with(Term::MTC, 1)
                .with(Term::MTC_PERIOD, Term::MTC_PERIOD.best_up_to(DEFAULT_PERIOD, caps))
                .with(Term::PSB_PERIOD, Term::PSB_PERIOD.best_up_to(DEFAULT_PERIOD.min(fitting), caps));
        }
        let config = config.overlaid(terms);
        config.validate(caps).map(|()| config)
    }

    /// Whether the trace says where each branch went.
    pub fn has_branches(self) -> bool {
        (self.has(Term::BRANCH) || !self.has(Term::PT)) && !self.has(Term::NOTNT)
    }

    pub fn overlaid(self, terms: &Terms) -> Config {
        terms.values.iter().fold(self, |config, &(term, value)| config.with(term, value))
    }

    pub fn get(self, term: Term) -> u64 {
        self.0 >> term.shift & term.max()
    }

    pub fn has(self, term: Term) -> bool {
        self.get(term) != 0
    }

    pub fn with(self, term: Term, value: u64) -> Config {
        Config(self.0 & !term.mask() | value << term.shift)
    }

    /// The driver's own rules, which it would answer with a bare EINVAL.
    fn validate(self, caps: &Caps) -> Result<(), TermError> {
        for term in Term::ALL {
            let name = term.name;
            let value = self.get(term);
            let valid = term.valid_values(caps);
            if let Some(cap) = term.needs.filter(|_| value != 0 && !term.is_supported(caps)) {
                return Err(TermError::Unsupported { name, cap });
            }
            let checked = value != 0 || (term == Term::MTC_PERIOD && self.has(Term::MTC));
            if term.choices.is_some() && checked && !valid.contains(&value) {
                return Err(TermError::Invalid { name, value, valid });
            }
        }
        for (term, needed) in [(Term::FUP_ON_PTW, Term::PTW), (Term::BRANCH, Term::PT)] {
            if self.has(term) && !self.has(needed) {
                return Err(TermError::Needs(term.name, needed.name));
            }
        }
        Ok(())
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let set = Term::ALL.into_iter().filter(|&term| self.has(term));
        let items = set.map(|term| match term.width {
            1 => term.name.to_owned(),
            _ => format!("{}={}", term.name, self.get(term)),
        });
        f.write_str(&items.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skylake() -> Caps {
        let caps =
            [("mtc", 1), ("mtc_periods", 0x249), ("psb_cyc", 1), ("psb_periods", 0x3f), ("cycle_thresholds", 0x3fff)];
        Caps(caps.map(|(name, value)| (name.to_owned(), value)).into())
    }

    fn choose(terms: &str, caps: &Caps) -> Result<u64, String> {
        let config = terms.parse().and_then(|terms| Config::choose(&terms, caps, 4 << 20));
        config.map(|config| config.0).map_err(|error| error.to_string())
    }

    #[test]
    fn the_defaults_are_perfs() {
        assert_eq!(choose("", &skylake()), Ok(0x300e601));
        assert_eq!(choose("intel_pt//u", &Caps::default()), Ok(0x2401));
    }

    #[test]
    fn terms_change_the_defaults() {
        assert_eq!(choose("intel_pt/cyc,noretcomp/u", &skylake()), Ok(0x300ee03));
        assert_eq!(choose("mtc=0,mtc_period=0,psb_period=0x5", &skylake()), Ok(0x5002401));
    }

    #[test]
    fn a_small_ring_gets_more_psbs() {
        let config = Config::choose(&Terms::default(), &skylake(), 16 << 10).unwrap();
        assert_eq!(config.get(Term::PSB_PERIOD), 1);
    }

    #[test]
    fn a_refusal_names_the_term_and_what_would_do() {
        let refusal = |terms, caps: &Caps| choose(terms, caps).unwrap_err();
        assert!(refusal("mtc_period=4", &skylake()).contains("`mtc_period=4`; use one of [0, 3, 6, 9]"));
        assert!(refusal("cyc", &Caps::default()).contains("does not support `cyc`"));
        assert!(refusal("cycles", &skylake()).contains("the terms are pt, cyc,"));
        assert!(refusal("cyc=2", &skylake()).contains("from 0 to 1"));
        assert!(refusal("pt=0", &skylake()).contains("`branch` needs `pt`"));
        assert!(refusal("cpu/cycles/", &skylake()).contains("intel_pt/TERMS/u"));
    }
}
