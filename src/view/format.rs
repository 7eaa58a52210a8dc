//! Numbers as people read them.

use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use crate::units::Nanos;

/// `1,234,567`: counts are exact, so they are never rounded.
pub fn count(value: u64) -> String {
    let digits = value.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// `3 threads`, `1 thread`.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// Three significant digits, in the largest unit that fits. Each of `units` is a thousand times the one before.
fn scaled(value: u64, units: &[&str]) -> String {
    let mut scaled = value as f64;
    let mut unit = 0;
    while scaled >= 999.5 && unit + 1 < units.len() {
        scaled /= 1000.0;
        unit += 1;
    }
    let decimals = if unit == 0 { 0 } else { usize::from(scaled < 99.95) + usize::from(scaled < 9.995) };
    format!("{scaled:.decimals$} {}", units[unit])
}

pub fn bytes(value: u64) -> String {
    scaled(value, &["B", "kB", "MB", "GB", "TB"])
}

pub fn duration(span: Nanos) -> String {
    scaled(span.0, &["ns", "µs", "ms", "s"])
}

/// The duration of a call. If the clock has not moved within it, it is only known to be short.
pub fn call_duration(span: Nanos, resolution: Option<Nanos>) -> String {
    match (span, resolution) {
        (Nanos(0), Some(resolution)) => format!("<{}", duration(resolution)),
        (Nanos(0), None) => "unknown".into(),
        _ => duration(span),
    }
}

/// A time on perf's clock, as listings and `--time` write it.
pub fn seconds(time: Nanos) -> String {
    format!("{}.{:09}", time.0 / 1_000_000_000, time.0 % 1_000_000_000)
}

/// Appends `value` with at least `width` digits. Listings write millions, and `write!` would be most of their cost.
pub fn push_digits(line: &mut Vec<u8>, mut value: u64, width: usize, padding: u8) {
    let mut digits = [padding; 20];
    let mut start = 20;
    while start == 20 || value != 0 {
        start -= 1;
        digits[start] = b'0' + (value % 10) as u8;
        value /= 10;
    }
    line.extend_from_slice(&digits[start.min(20 - width)..]);
}

/// Lines in which each cell but the last is aligned to the right, in a column at least as wide as `widths` says.
pub fn columns(rows: &[Vec<String>], widths: &[usize]) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().map(|row| row[column].width()).chain(widths.get(column).copied()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, |row| row.len() - 1)).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{}{cell}  ", " ".repeat(width - cell.width())))
            .chain(row.last().cloned())
            .collect()
    };
    rows.iter().map(line).collect()
}

/// Fits the lines of a table into `width` columns, by cutting the last column. A function first loses the details in
/// parentheses. Anything else is cut on the left, which keeps the file's name of a path.
pub fn fit(lines: &mut [String], width: usize) {
    const MIN_ROOM: usize = 12;
    let Some(start) = lines.first().and_then(|heading| Some(heading[..heading.rfind("  ")?].width() + 2)) else {
        return;
    };
    let room = width.saturating_sub(start).max(MIN_ROOM);
    for line in lines {
        if line.width() <= start + room {
            continue;
        }
        let (figures, _) = line.unicode_truncate(start);
        let mut cell = line[figures.len()..].to_owned();
        if let Some((name, _)) = cell.split_once("  (").filter(|(name, _)| !name.starts_with('/')) {
            let has_room_for_some = name.width() + "  (…".width() < room;
            cell = if has_room_for_some { format!("{}…", cell.unicode_truncate(room - 1).0) } else { name.into() };
        }
        if cell.width() > room {
            cell = format!("…{}", cell.unicode_truncate_start(room - 1).0);
        }
        *line = format!("{figures}{cell}");
    }
}

/// Never rounds a part up to the whole.
pub fn percent(part: u64, whole: u64) -> String {
    let share = 100.0 * part as f64 / whole.max(1) as f64;
    format!("{:.1}%", if part < whole { share.min(99.9) } else { share })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_cut_on_the_left() {
        let mut lines =
            ["calls  object", "    1  /usr/lib/x86_64-linux-gnu/libm.so.6", "    2  /bin/ls"].map(String::from);
        fit(&mut lines, 24);
        assert_eq!(lines, ["calls  object", "    1  …ux-gnu/libm.so.6", "    2  /bin/ls"]);
    }

    #[test]
    fn a_function_keeps_its_name_before_its_details() {
        let mut lines = ["calls  function", "    1  read  (libc.so.6, guest-user)", "    2  geometry::distance  (app)"]
            .map(String::from);
        fit(&mut lines, 24);
        assert_eq!(lines, ["calls  function", "    1  read  (libc.so.6…", "    2  …ometry::distance"]);
    }

    #[test]
    fn numbers_read_naturally() {
        assert_eq!([0, 999, 1000, 49_380, 1_234_567].map(count), ["0", "999", "1,000", "49,380", "1,234,567"]);
        assert_eq!(
            [999, 1000, 99_960, 999_600, 31_400_000].map(bytes),
            ["999 B", "1.00 kB", "100 kB", "1.00 MB", "31.4 MB"]
        );
        assert_eq!(duration(Nanos(7_200_000_000_000)), "7200 s");
        assert_eq!(seconds(Nanos(12_000_000_345)), "12.000000345");
        assert_eq!([percent(99_999, 100_000), percent(5, 5), percent(0, 0)], ["99.9%", "100.0%", "0.0%"]);
    }

    #[test]
    fn a_wide_character_takes_two_columns() {
        let rows = [["名前", "function"], ["abc", "一二三四五六七八九十"]].map(|row| row.map(String::from).to_vec());
        let mut lines = columns(&rows, &[]);
        fit(&mut lines, 19);
        assert_eq!(lines, ["名前  function", " abc  …五六七八九十"]);
    }
}
