//! What `record --when` says: when it is armed, at each hit, and at the end.

use std::path::PathBuf;

use anyhow::Result;

use super::look_up::absence_words;
use super::output::{quoted, say};
use crate::analysis::Percentiles;
use crate::code::{Absence, Pattern};
use crate::session::Written;
use crate::trigger::{Hit, Length, News, Seen, Unwatched, Watched};
use crate::units::Nanos;
use crate::view::format::{bytes, call_duration, count, counted, duration, percent};
use crate::view::latency::{flags, reasons};

const MAX_FUNCTIONS: usize = 10;
/// A smaller cost for each context switch is not mentioned.
const NOTICEABLE: Nanos = Nanos(1000);
const MAY_MISS: &str = "calls may be missed where trace comes faster than it can be decoded";

pub fn tell_news(pattern: &Pattern, news: News) {
    match news {
        News::Armed { functions, method, sites, cost, events } => {
            let names: Vec<String> = functions.iter().take(MAX_FUNCTIONS).map(|function| function.label()).collect();
            let object = functions.first().map_or("", |function| &function.object);
            let cost =
                cost.map(|cost| format!("; each call passes two, and takes about {} longer", duration(cost + cost)));
            let probes = counted(sites as u64, method.noun());
            let switches =
                events.map(|events| (events.0, events.switch_cost())).filter(|&(_, cost)| cost >= NOTICEABLE);
            let switches = switches.map(|(count, cost)| {
                format!(
                    "; each thread has {count} perf events, which add about {} to its context switches",
                    duration(cost)
                )
            });
            let costs = cost.unwrap_or_default() + &switches.unwrap_or_default();
            say(format_args!("armed on {} in {object}, by {probes}{costs}", names.join(", ")));
        }
        News::Refused { reason, is_decoded: true } => {
            say(format_args!("armed on {}, by decoding, since {reason}; {MAY_MISS}", pattern.text));
        }
        News::Refused { reason, is_decoded: false } => {
            say(format_args!("warning: more code that {} names is not watched, since {reason}", pattern.text));
        }
        News::NoMatch(objects) => {
            // Telling a name that is only inlined takes the DWARF, which must not hold up other news.
            let name = pattern.clone();
            std::thread::spawn(move || match Absence::of(&name, &objects) {
                // A JIT compiler or a library may yet bring it. If none does, that is said at the end.
                Absence::NoSymbol { nearest, for_scripts, .. } if nearest.is_empty() || for_scripts.is_some() => {}
                absence => say(format_args!("warning: {}", absence_words(&name, &absence, false))),
            });
            say(format_args!("armed on {}, by decoding, since no code has it yet; {MAY_MISS}", pattern.text));
        }
        News::TooHot { per_second, share } => say(format_args!(
            "warning: {} is too hot for probes: they fire {} times a second, and take {:.0}% of a CPU from the \
             target; name a function that calls it",
            pattern.text,
            count(per_second),
            100.0 * share
        )),
    }
}

pub fn tell_hit(
    Hit { call, length, arguments, has_gap, awaited_for, resolution }: &Hit,
    saved: &Result<(PathBuf, Written)>,
) {
    let span = match length {
        Length::Timed | Length::Completed => format!("taking {}", call_duration(call.duration_ns, *resolution)),
        Length::AtLeast => format!("taking at least {}", duration(call.duration_ns)),
        Length::StillOpen => format!("still open after {}", duration(call.duration_ns)),
    };
    let caught = match length {
        Length::Completed => format!("{} has ended, {span} in {}", call.function, call.comm),
        _ => format!("caught {} {span} in {}", call.function, call.comm),
    };
    let (path, written) = match saved {
        Ok(saved) => saved,
        Err(error) => return say(format_args!("{caught}, but {error:#}")),
    };
    say(format_args!("{caught}; saved {} of trace to {}", bytes(written.trace_bytes), path.display()));
    if let Some(wait) = awaited_for {
        say(format_args!("if it ends within {}, it will be saved again, whole; Ctrl-C stops waiting", duration(*wait)));
    }
    if !arguments.is_empty() && *length != Length::Completed {
        let word = |&value: &u64| if value < 1 << 16 { value.to_string() } else { format!("{value:#x}") };
        say(format_args!("its integer arguments: {}", arguments.iter().map(word).collect::<Vec<_>>().join(", ")));
    }
    if *has_gap {
        say("warning: part of that call is not in its trace; `ptscope report` gives the gaps");
    }
    say(format_args!("see it with: ptscope script -i {} --show calls {}", path.display(), flags(call)));
    let function = quoted(call.function.trim_end_matches(" [kernel]"));
    say(format_args!("see why with: ptscope explain -i {} {function}", quoted(&path.to_string_lossy())));
}

pub fn tell_watched(pattern: &Pattern, limit: Option<Nanos>, watched: &Watched) {
    let Watched { hits, functions, is_probed, totals, resolution, objects, is_whole, .. } = watched;
    let mut all: Vec<_> = functions.iter().map(|(function, seen)| (function, seen, seen.timed.percentiles())).collect();
    all.sort_by_key(|(function, _, times)| (std::cmp::Reverse(times.max_ns), function.label()));
    let calls = match all[..] {
        [] => format!("0 calls of {}", pattern.text),
        [(function, seen, _)] => format!("{} of {}", counted(seen.calls(), "call"), function.label()),
        _ => format!("calls of {}", counted(all.len() as u64, "function")),
    };
    if *is_probed {
        say(format_args!("watched by probes, with {calls}"));
    } else if totals.trace_bytes == 0 {
        say("there was no trace to examine");
    } else {
        let share = percent(totals.decoded_bytes, totals.trace_bytes);
        say(format_args!("examined {share} of {} of trace, with {calls}", bytes(totals.trace_bytes)));
    }
    for &(function, seen, times) in all.iter().take(MAX_FUNCTIONS) {
        say(format_args!("{}: {}", function.label(), seen_words(seen, times, *resolution)));
    }
    all.iter().take(MAX_FUNCTIONS).filter_map(|(function, ..)| function.note()).for_each(say);
    for why in &watched.unwatched {
        say(format_args!("warning: {}", unwatched_words(*why)));
    }
    if watched.dropped != 0 {
        let calls = counted(watched.dropped, "call");
        say(format_args!(
            "warning: {calls} passed the limit while too many others waited to be saved; raise the limit"
        ));
    }
    if *hits != 0 {
        return;
    }
    let why = match all.first() {
        _ if !watched.unwatched.is_empty() => {
            "no call is known to have passed the limit; one that was not watched may have".into()
        }
        None => match Absence::of(pattern, objects) {
            Absence::NoSymbol { .. } if *is_probed => format!("{} was not called while it was watched", pattern.text),
            absence => absence_words(pattern, &absence, *is_whole),
        },
        Some(_) if all.iter().any(|(_, seen, _)| seen.untimed.total() + seen.unsettled != 0) => {
            "no call is known to have passed the limit; one that was not timed may have".into()
        }
        Some(_) if all.iter().any(|(_, seen, _)| seen.unseen != 0) => {
            format!("no call took more than {}", duration(limit.unwrap_or_default()))
        }
        Some((_, _, worst)) => format!("the slowest took {}", call_duration(worst.max_ns, *resolution)),
    };
    say(format_args!("nothing was saved, since {why}"));
}

fn unwatched_words(why: Unwatched) -> &'static str {
    match why {
        Unwatched::Refused => "some code with the function could have no probes, so its calls were not seen",
        Unwatched::BeforeProbes => {
            "code with the function was exec'd or loaded meanwhile, and calls that began before it had its probes were \
             not seen; as root, -a has them in the file from its first use on"
        }
        Unwatched::Descendants => "the command has left processes behind, which are not watched; name them with -p",
    }
}

/// `20 calls, 19 timed; 1 still open; p50 2 ms, ...`
fn seen_words(seen: &Seen, times: Percentiles, resolution: Option<Nanos>) -> String {
    let timed = seen.timed.count();
    let mut parts = vec![counted(seen.calls(), "call")];
    if timed != seen.calls() {
        parts[0] += &format!(", {} timed", count(timed));
    }
    parts.extend((seen.untimed.total() != 0).then(|| reasons(seen.untimed, None)));
    parts.extend((seen.unseen != 0).then(|| format!("{} left within the limit, past no probe", count(seen.unseen))));
    parts.extend(
        (seen.unsettled != 0).then(|| format!("{} left past no probe, at a time not known", count(seen.unsettled))),
    );
    let [p50, p90, p99, max] =
        [times.p50_ns, times.p90_ns, times.p99_ns, times.max_ns].map(|span| call_duration(span, resolution));
    parts.extend((timed != 0).then(|| format!("p50 {p50}, p90 {p90}, p99 {p99}, max {max}")));
    parts.extend((seen.repeated != 0).then(|| {
        format!(
            "{} taken for Go's preemption at the probe, not for a call after a panic",
            counted(seen.repeated, "repeat")
        )
    }));
    parts.join("; ")
}
