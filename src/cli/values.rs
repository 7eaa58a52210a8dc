//! Reads the values of arguments. Each error says what was expected.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use crate::code::Space;
use crate::host::parse_cpu_list;
use crate::session::Supplied;
use crate::trigger::Condition;
use crate::units::{Address, Cpu, FileOffset, Nanos, Pid, parse_number, parse_seconds};

#[derive(Clone, Debug)]
pub struct CpuList(pub Vec<Cpu>);

pub fn id(text: &str) -> Result<u32, &'static str> {
    let id = parse_number(text).and_then(|id| i32::try_from(id).ok()).filter(|&id| id > 0);
    id.map(|id| id as u32).ok_or("expected the number of a process or thread")
}

pub fn cpus(text: &str) -> Result<CpuList, &'static str> {
    parse_cpu_list(text).map(CpuList).ok_or("expected numbers and ranges, such as 0-3,8")
}

pub fn jobs(text: &str) -> Result<NonZeroUsize, &'static str> {
    parse_number(text)
        .filter(|&jobs| jobs <= 256)
        .and_then(|jobs| NonZeroUsize::new(jobs as usize))
        .ok_or("expected a number from 1 to 256")
}

pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim().parse().ok();
    number
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("expected a percentage, such as 2% or 0.5%")
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let duration = humantime::parse_duration(text).ok().or_else(seconds).filter(|duration| !duration.is_zero());
    duration.ok_or("expected a time above zero, such as 10ms, 2.5s or 1m")
}

/// `K`, `M` and `G` stand for powers of `thousand`; `KiB` and the like always stand for powers of 1024.
fn size(text: &str, thousand: u64) -> Option<u64> {
    parse_number(text).or_else(|| {
        let (number, unit) = text.split_at(text.find(|character: char| !character.is_ascii_digit())?);
        let unit = unit.trim().to_ascii_lowercase();
        let (prefix, thousand) = match unit.strip_suffix("ib") {
            Some(prefix) => (prefix, 1024),
            None => (unit.strip_suffix('b').unwrap_or(&unit), thousand),
        };
        let power = ["", "k", "m", "g"].iter().position(|known| *known == prefix)?;
        parse_number(number)?.checked_mul(thousand.pow(power as u32))
    })
}

/// Rounds up to a power of two, as the kernel needs.
pub fn ring_size(text: &str) -> Result<usize, &'static str> {
    let size = size(text, 1024).filter(|size| (4 << 10..=1 << 30).contains(size));
    size.map(|size| size.next_power_of_two() as usize).ok_or("expected a size from 4K to 1G, such as 64K or 16M")
}

pub fn file_size(text: &str) -> Result<u64, &'static str> {
    size(text, 1000).filter(|&size| size >= 1000).ok_or("expected a size from 1KB, such as 20MB")
}

pub fn recording_size(text: &str) -> Result<u64, &'static str> {
    size(text, 1000).filter(|&size| size >= 100_000).ok_or("expected a size from 100KB, such as 2GB")
}

/// Like [`duration`], but allows zero.
pub fn span(text: &str) -> Result<Nanos, &'static str> {
    let is_zero = text == "0" || humantime::parse_duration(text) == Ok(Duration::ZERO);
    if is_zero { Ok(Nanos(0)) } else { duration(text).map(Nanos::from) }
}

/// One end of `--time`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    At(Nanos),
    AfterStart(Nanos),
    BeforeEnd(Nanos),
}

impl Moment {
    /// In a trace that has this `extent`.
    pub fn within(self, extent: &Range<Nanos>) -> Nanos {
        match self {
            Moment::At(time) => time,
            Moment::AfterStart(offset) => extent.start + offset,
            Moment::BeforeEnd(offset) => extent.end - offset,
        }
    }
}

pub fn time_range(text: &str) -> Result<Range<Moment>, &'static str> {
    let moment = |text: &str, default: Nanos| match text.trim() {
        "" => Some(Moment::At(default)),
        text if let Some(offset) = text.strip_prefix('+') => span(offset).ok().map(Moment::AfterStart),
        text if let Some(offset) = text.strip_prefix('-') => span(offset).ok().map(Moment::BeforeEnd),
        text => parse_seconds(text).map(Moment::At),
    };
    let range =
        text.split_once(',').and_then(|(start, end)| Some(moment(start, Nanos(0))?..moment(end, Nanos::NEVER)?));
    let is_backwards = |range: &Range<Moment>| matches!(*range, Range { start: Moment::At(start), end: Moment::At(end) } if end < start);
    range.filter(|range| !is_backwards(range)).ok_or(
        "expected START,END: seconds as listings print them, such as 12.5,12.75, or offsets from the trace's start and \
         end, such as +2s,-1ms; either may be left out",
    )
}

pub fn space(text: &str) -> Result<Space, &'static str> {
    Space::ALL.into_iter().find(|space| space.name() == text).ok_or("expected user, kernel, guest-user or guest-kernel")
}

/// `FUNCTION` or `FUNCTION > DURATION`. The function's name may hold `>` too, as a template's does.
pub fn condition(text: &str) -> Result<Condition, &'static str> {
    let is_number =
        |limit: &str| limit.trim().starts_with(|character: char| character.is_ascii_digit() || character == '.');
    let limit = text
        .rsplit_once('>')
        .filter(|&(name, limit)| is_number(limit) || !(name.contains('<') || name.contains("operator")));
    let (name, longer_than) = match limit {
        Some((name, limit)) => (name.trim(), Some(span(limit.trim())?)),
        None => (text.trim(), None),
    };
    if name.is_empty() {
        return Err("expected FUNCTION or 'FUNCTION > DURATION'");
    }
    Ok(Condition { function: name.into(), longer_than })
}

pub fn map(text: &str) -> Result<Supplied, &'static str> {
    let parse = || {
        // From the right, since the file's name may hold colons.
        let mut fields = text.rsplitn(4, ':');
        let mut number = || parse_number(fields.next()?);
        let start = Address(number()?);
        let size = number().filter(|&size| size != 0)?;
        let offset = FileOffset(number()?);
        Some(Supplied::Map { path: fields.next()?.into(), offset, size, start })
    };
    parse().ok_or("expected FILE:OFFSET:SIZE:VADDR, such as a.out:0x1000:0x27:0x401000")
}

pub fn elf(text: &str) -> Result<Supplied, &'static str> {
    if let Some((path, base)) = text.rsplit_once('@')
        && let Some(base) = parse_number(base)
    {
        return Ok(Supplied::Elf { path: path.into(), base: Some(Address(base)) });
    }
    Ok(Supplied::Elf { path: text.into(), base: None })
}

/// Turns `FAMILY/MODEL` into the CPU id that perf would write.
pub fn cpu_model(text: &str) -> Result<String, &'static str> {
    match text.split('/').map(parse_number).collect::<Option<Vec<u64>>>().as_deref() {
        Some([family, model] | [family, model, _]) => Ok(format!("GenuineIntel,{family},{model},0")),
        _ => Err("expected FAMILY/MODEL, such as 6/85 or 6/0x55"),
    }
}

pub fn address_range(text: &str) -> Result<Range<u64>, &'static str> {
    let range = text.split_once(':').and_then(|(start, size)| parse_number(start).zip(parse_number(size)));
    range
        .and_then(|(start, size)| Some(start..start.checked_add(size)?))
        .ok_or("expected START:SIZE, such as 0x401000:0x80")
}

pub fn guest_path(text: &str) -> Result<(Option<Pid>, PathBuf), &'static str> {
    if let Some((pid, path)) = text.split_once('=')
        && let Ok(pid) = id(pid)
    {
        return Ok((Some(Pid(pid)), path.into()));
    }
    Ok((None, text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_round_up() {
        assert_eq!(
            ["4096", "0x2000", "16K", "3MiB", "1g"].map(ring_size),
            [4096, 8192, 16 << 10, 4 << 20, 1 << 30].map(Ok)
        );
        assert!(["", "1", "2G", "K", "-4K", "4X"].map(ring_size).iter().all(Result::is_err));
    }

    #[test]
    fn times_keep_their_nanoseconds() {
        assert_eq!(
            time_range("17000000.000000001,17000000.5"),
            Ok(Moment::At(Nanos(17_000_000_000_000_001))..Moment::At(Nanos(17_000_000_500_000_000)))
        );
        assert_eq!(time_range("3,"), Ok(Moment::At(Nanos(3_000_000_000))..Moment::At(Nanos::NEVER)));
        assert_eq!(
            time_range("+2,-1ms"),
            Ok(Moment::AfterStart(Nanos(2_000_000_000))..Moment::BeforeEnd(Nanos(1_000_000)))
        );
        assert!(["3", "2,1", "a,b", "-,", "-soon,", "1.0000000001,2"].map(time_range).iter().all(Result::is_err));
    }

    #[test]
    fn a_condition_tells_a_limit_from_a_template() {
        let read = |text| condition(text).map(|condition| (condition.function.text, condition.longer_than));
        assert_eq!(read("serve > 2ms"), Ok(("serve".into(), Some(Nanos(2_000_000)))));
        assert_eq!(read("Map<K>::get>5us"), Ok(("Map<K>::get".into(), Some(Nanos(5000)))));
        assert_eq!(read("Map<K>::get"), Ok(("Map<K>::get".into(), None)));
        assert!(["serve > soon", "> 2ms"].map(read).iter().all(Result::is_err));
    }

    #[test]
    fn durations_take_a_unit_or_are_seconds() {
        assert_eq!(
            ["10ms", "2.5s", "1m", "0.25", "3"].map(duration),
            [10, 2500, 60_000, 250, 3000].map(|ms| Ok(Duration::from_millis(ms)))
        );
        assert!(["0", "0s", "-1", "soon", "inf"].map(duration).iter().all(Result::is_err));
    }
}
