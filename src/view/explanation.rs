//! Why the slowest call was slow, in one screen.

use std::collections::BTreeMap;

use super::chain::{Context, park_lines, wait_lines};
use super::format::{call_duration, columns, count, counted, duration};
use super::latency::{calls_and_reasons, flags};
use crate::analysis::{CallCost, Comparison, Cost, Kind, SingleCall};
use crate::code::Space;
use crate::profile::{Report, ShortNames};
use crate::units::Nanos;

/// With the rest and a short chain of waits, that fills 24 lines.
const MAX_ROWS: usize = 12;
const MAX_WAITS: usize = 2;

/// A step, and whether steps were left out between it and the one that it is shown under.
#[derive(Clone, Copy)]
struct Row<'a> {
    step: &'a CallCost,
    indent: usize,
    follows_gap: bool,
}

/// Whether row `index` only passes its time on to its one callee.
fn passes_through(rows: &[Row<'_>], index: usize) -> bool {
    let Row { step, indent, .. } = rows[index];
    let mut callees =
        rows[index + 1..].iter().take_while(|row| row.indent > indent).filter(|row| row.indent == indent + 1);
    let (Some(callee), None) = (callees.next(), callees.next()) else { return false };
    let caller = rows[..index].iter().rfind(|row| row.indent < indent);
    // A script's function is what the user knows, and the other is where the call leaves the typical path.
    if step.is_script || step.typical.is_none() && caller.is_some_and(|caller| caller.step.typical.is_some()) {
        return false;
    }
    let is_alike = callee.step.space == step.space && (callee.step.slowest.calls <= step.slowest.calls || step.inlined);
    is_alike && callee.step.extra().0 >= step.extra().0 / 10 * 8
}

/// Leaves out the steps with less than the extra time divided by `noise`, and then those that only pass it on.
fn rows_above(steps: &[CallCost], noise: u64) -> Vec<Row<'_>> {
    let least = steps.first().map_or(0, |root| root.extra().0 / noise);
    let mut hidden_from = usize::MAX;
    let mut rows = Vec::new();
    for step in steps {
        if step.depth <= hidden_from {
            hidden_from = if step.extra().0 < least { step.depth } else { usize::MAX };
            rows.extend((hidden_from == usize::MAX).then_some(Row { step, indent: step.depth, follows_gap: false }));
        }
    }
    // The first callee says what the call was doing, and the last ones where the time went.
    while rows.len() > MAX_ROWS
        && let Some(index) = (2..rows.len()).find(|&index| passes_through(&rows, index))
    {
        let indent = rows.remove(index).indent;
        rows[index].follows_gap = true;
        rows[index..].iter_mut().take_while(|row| row.indent > indent).for_each(|row| row.indent -= 1);
    }
    rows
}

fn kinds(spent: impl Iterator<Item = (Kind, Nanos)>) -> String {
    let mut spent: Vec<_> = spent.filter(|&(_, span)| span != Nanos(0)).collect();
    spent.sort_by_key(|&(_, span)| std::cmp::Reverse(span));
    spent.iter().map(|&(kind, span)| format!("{} {}", kind.words(), duration(span))).collect::<Vec<_>>().join(", ")
}

/// The extra time of the callees that have no row, beside others that have one or beneath the call's own function.
fn scattered(rows: &[Row<'_>]) -> Nanos {
    let has_callees =
        |index: usize| index == 0 || rows.get(index + 1).is_some_and(|next| next.indent > rows[index].indent);
    let shown = |(index, row): (usize, &Row<'_>)| match has_callees(index) {
        true => row.step.kinds.values().map(|span| span.0).sum(),
        false => row.step.extra().0,
    };
    rows.first().map_or(Nanos(0), |root| root.step.extra()) - Nanos(rows.iter().enumerate().map(shown).sum())
}

/// The last line is empty, unless much of the time is in no row.
fn tree_lines(steps: &[CallCost], names: &ShortNames<'_>, resolution: Option<Nanos>) -> Vec<String> {
    let mut choices = [20, 10, 5, 3].into_iter().map(|noise| rows_above(steps, noise));
    let mut rows = choices.find(|rows| rows.len() <= MAX_ROWS).unwrap_or_else(|| rows_above(steps, 2));
    let scattered = scattered(&rows);
    // A recursion through several functions can be of any depth, so its middle goes.
    if let Some(surplus @ 1..) = rows.len().checked_sub(MAX_ROWS) {
        rows.drain(MAX_ROWS / 2..MAX_ROWS / 2 + surplus);
        let shift = rows[MAX_ROWS / 2].indent.saturating_sub(rows[MAX_ROWS / 2 - 1].indent + 1);
        rows[MAX_ROWS / 2].follows_gap = true;
        rows[MAX_ROWS / 2..].iter_mut().for_each(|row| row.indent = row.indent.saturating_sub(shift));
    }

    let least = Nanos(steps.first().map_or(0, |root| root.extra().0 / 10));
    let cells = |&Row { step, indent, follows_gap }: &Row<'_>| {
        let both = |cell: &dyn Fn(Cost) -> String| [cell(step.slowest), step.typical.map_or("-".into(), cell)];
        let time =
            both(&|cost| format!("{}{}", if step.inlined { "~" } else { "" }, call_duration(cost.ns, resolution)));
        let calls = both(&|cost| cost.calls.map_or("?".into(), count));
        let suffix = match step.space {
            _ if step.inlined => " [i]",
            Space::User => "",
            Space::Kernel => " [k]",
            _ => " [g]",
        };
        let notable = step.kinds.iter().filter(|&(&kind, &span)| kind != Kind::Running && span >= least);
        let notable: String = notable.map(|(kind, _)| format!(": {}", kind.words())).collect();
        let name = format!(
            "{:indent$}{}{}{suffix}{notable}",
            "",
            if follows_gap { "… " } else { "" },
            names.of(&step.function)
        );
        [time, calls, both(&|cost| count(cost.instructions))].into_iter().flatten().chain([name]).collect()
    };
    let heading = ["time", "typical", "calls", "typical", "insns", "typical", "where"].map(str::to_owned).to_vec();
    let mut lines = columns(&[heading].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>(), &[]);
    let is_notable = scattered.0 > 3 * least.0;
    lines.push(if is_notable {
        format!("and {} more in smaller callees of these", duration(scattered))
    } else {
        String::new()
    });
    lines
}

pub fn lines(comparison: &Comparison, report: &Report, context: &Context<'_>) -> Vec<String> {
    let Comparison {
        calls,
        untimed,
        others,
        slowest,
        slowest_is_open,
        typical,
        differences,
        tree,
        waits,
        screenful,
        ..
    } = comparison;
    let describe = |kind: &str, call: &SingleCall| {
        let span = call_duration(call.duration_ns, report.resolution_ns);
        format!("{kind} {span:>8}  in {}  {}", call.comm, flags(call))
    };
    let names = report.short_names();
    let mut lines = vec![format!("{}: {}", names.of(&slowest.function), calls_and_reasons(*calls, *untimed, None))];
    if !others.is_empty() {
        let more = counted(others.len() as u64, "other function");
        lines.push(format!("it has the slowest call; the name also matches {more}, such as {}", names.of(&others[0])));
    }
    lines.push(
        describe("slowest", slowest)
            + match (slowest_is_open, comparison.slowest_is_lower_bound) {
                (true, _) => "  (still open)",
                (false, true) => "  (at least)",
                (false, false) => "",
            },
    );
    lines.push(
        typical
            .as_ref()
            .map_or("there is no other call to compare it with".into(), |typical| describe("typical", typical)),
    );
    if differences.is_empty() {
        return lines;
    }

    lines.push(String::new());
    lines.extend(tree_lines(tree, &names, report.resolution_ns));
    let mut totals = BTreeMap::<Kind, Nanos>::new();
    for row in differences {
        row.kinds.iter().for_each(|(&kind, &span)| *totals.entry(kind).or_default() += span - row.typical_ns);
    }
    let more = Nanos(totals.values().map(|span| span.0).sum());
    let less = more - (slowest.duration_ns - typical.as_ref().map_or(Nanos(0), |typical| typical.duration_ns));
    let elsewhere = if less.0 > more.0 / 10 { format!("; {} less elsewhere", duration(less)) } else { String::new() };
    lines.push(format!("extra time: {}{elsewhere}", kinds(totals.into_iter())));
    lines.extend(waits.iter().take(MAX_WAITS).flat_map(|waiting| wait_lines(waiting, &names, context)));
    lines.extend(comparison.parked.iter().flat_map(|link| park_lines(link, context)));
    let limit = screenful.map_or(String::new(), |least| format!(" --min-duration {least}ns"));
    let command =
        |input| format!("its calls: ptscope script{input} --under {}{limit} {}", context.function, flags(slowest));
    lines.extend(context.input.map(command));
    lines
}
