//! A crash, as the first thing that a report says.

use super::format::{counted, seconds};
use crate::profile::{Crash, CrashKind, ShortNames};
use crate::x86::Class;

const MAX_FRAMES: usize = 8;

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn lines(crash: &Crash, names: &ShortNames<'_>) -> Vec<String> {
    let Crash { signal, pid, tid, comm, kind, address, function, object, offset, instruction, class, .. } = crash;
    let who = match (tid, comm) {
        (Some(tid), Some(comm)) => format!("{comm} (pid {pid}, tid {tid})"),
        (Some(tid), None) => format!("pid {pid}, tid {tid}"),
        (None, _) => format!("pid {pid}"),
    };
    let mut lines = vec![match signal {
        Some(signal) => format!("CRASH: {signal} in {who}"),
        None => format!("CRASH or kill: a signal has ended {who}; --kernel would say which"),
    }];
    lines[0].extend(crash.time_ns.map(|time| format!(", at {}", seconds(time))));
    if crash.earlier_crashes != 0 {
        lines[0] += &format!(", after {} in other processes", counted(crash.earlier_crashes, "other"));
    }
    let (Some(kind), Some(address), Some(function), Some(object), Some(offset)) =
        (kind, address, function, object, offset)
    else {
        lines.push(
            "  where is not known: the signal came from outside, or the trace lacks its last instructions".into(),
        );
        return lines;
    };

    let function = names.of(function);
    let is_return = *class == Some(Class::Return);
    lines.push(match kind {
        CrashKind::Nowhere if is_return => {
            format!("  at the return from {function}, to {address}, where there is no code")
        }
        CrashKind::Nowhere => format!("  at a jump to nowhere: {function} went to {address}, where there is no code"),
        CrashKind::Fault if is_return => format!("  at the return from {function}, whose return address is bad"),
        CrashKind::Fault => format!("  at {address}, in {function}"),
        CrashKind::Raised => format!("  raised by the thread itself, in {function}"),
        CrashKind::Stopped => format!("  while it was in {function}; the signal may have come from outside"),
    });
    let text = instruction.as_deref().unwrap_or("?").split_whitespace().collect::<Vec<_>>().join(" ");
    let own_line = crash.inlined_line.as_ref().map_or(String::new(), |line| format!(" at {}", file_name(line)));
    let inlined = crash.inlined.last().map_or(String::new(), |name| format!(", inlined from {name}{own_line}"));
    lines.push(format!("  instruction: {text}  ({function}+{offset:#x} in {}{inlined})", file_name(object)));
    for (index, (name, line)) in crash.stack.iter().zip(&crash.lines).take(MAX_FRAMES).enumerate() {
        let line = line.as_ref().map_or(String::new(), |line| format!("  ({})", file_name(line)));
        lines.push(format!("  {:6} {}{line}", if index == 0 { "stack:" } else { "" }, names.of(name)));
    }
    if let Some(more @ 1..) = crash.stack.len().checked_sub(MAX_FRAMES) {
        let rest =
            if crash.stack.last().is_some_and(|last| last == "[folded]") { ", and more beneath them" } else { "" };
        lines.push(format!("         and {more} more, which `ptscope report --json` lists{rest}"));
    }
    if !crash.last_calls.is_empty() {
        lines.push(format!(
            "  last calls: {}",
            crash.last_calls.iter().map(|name| names.of(name)).collect::<Vec<_>>().join(", ")
        ));
    }
    if !crash.other_tids.is_empty() {
        let others: Vec<String> = crash.other_tids.iter().map(ToString::to_string).collect();
        lines.push(format!(
            "  this is the likeliest thread, but it may be tid {}; --kernel tells for sure",
            others.join(" or ")
        ));
    }
    lines
}
