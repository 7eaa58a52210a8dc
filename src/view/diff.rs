//! Two recordings side by side.

use super::format::{columns, count};
use crate::analysis::{FunctionChange, Status};
use crate::code::Space;

/// `+1,200`, `-3` or `0`.
pub fn difference(old: u64, new: u64) -> String {
    let sign = if new < old {
        "-"
    } else if new > old {
        "+"
    } else {
        ""
    };
    format!("{sign}{}", count(old.abs_diff(new)))
}

/// The difference as a share of `whole`.
pub fn growth(old: u64, new: u64, whole: u64) -> String {
    format!("{:+.2}%", 100.0 * (new as f64 - old as f64) / whole.max(1) as f64)
}

/// The heading, and a line for each function that has changed. `total` is the old side's instructions.
pub fn lines(changes: &[FunctionChange], total: u64) -> Vec<String> {
    let cells = |FunctionChange { short_name, object, space, status, old, new, .. }: &FunctionChange| {
        let calls = match old.calls.zip(new.calls) {
            Some((old, new)) if old == new => count(new),
            Some((old, new)) => format!("{} > {}", count(old), count(new)),
            None => "-".into(),
        };
        let details = [
            Some(object.rsplit('/').next().unwrap_or_default()).filter(|_| !object.ends_with("kallsyms]")),
            (*space != Space::User).then(|| space.name()),
            old.calls.and(new.calls).is_none().then_some("inlined"),
        ];
        let own = match status {
            Status::New => "new".into(),
            Status::Vanished => "vanished".into(),
            _ => growth(old.instructions, new.instructions, old.instructions),
        };
        vec![
            growth(old.instructions, new.instructions, total),
            difference(old.instructions, new.instructions),
            own,
            calls,
            format!("{short_name}  ({})", details.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        ]
    };
    let heading = ["of total", "instructions", "of its own", "calls", "function"].map(str::to_owned).to_vec();
    let rows = changes.iter().filter(|change| change.status != Status::Same).map(cells);
    columns(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), &[])
}
