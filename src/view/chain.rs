//! A wait, and the threads behind it, down to the one that worked.

use std::ops::Range;

use super::format::{count, duration, percent, seconds};
use crate::analysis::{Link, OtherThread, Trail, WaitKind, Waiting};
use crate::code::Space;
use crate::profile::ShortNames;
use crate::units::Nanos;

/// What an explanation needs to suggest commands.
pub struct Context<'a> {
    /// The flags that name the recording, each after a space. `None` if it is not in a file.
    pub input: Option<&'a str>,
    /// The function, as a shell takes it.
    pub function: &'a str,
    pub has_kernel: bool,
    pub has_guests: bool,
}

fn thread_words(OtherThread { tid, comm, goroutine, .. }: &OtherThread) -> String {
    match (goroutine, comm) {
        (Some(goroutine), _) => format!("the goroutine {goroutine} (tid {tid})"),
        (None, Some(comm)) => format!("{comm} (tid {tid})"),
        (None, None) => format!("thread {tid}"),
    }
}

/// Empty if the stack is not known.
fn place(trail: &Trail) -> String {
    const MAX_LENGTH: usize = 80;
    let forms = (0..trail.brief.len()).map(|first| trail.brief[first..].join(" > "));
    let fitting = forms.reduce(|longer, shorter| if longer.len() <= MAX_LENGTH { longer } else { shorter });
    fitting.map_or(String::new(), |frames| format!(" in {frames}"))
}

/// How a wait has ended.
struct Ending<'a> {
    kind: WaitKind,
    thread: Option<&'a OtherThread>,
    by_interrupt: bool,
    candidates: Option<usize>,
    time: &'a Range<Nanos>,
}

impl Ending<'_> {
    fn of(Link { kind, time_ns, thread, woken_by_interrupt, candidates, .. }: &Link) -> Ending<'_> {
        Ending {
            kind: *kind,
            thread: thread.as_ref(),
            by_interrupt: *woken_by_interrupt,
            candidates: *candidates,
            time: time_ns,
        }
    }

    /// The last of `lines` tells of the wait. `whole` is what to call its time.
    fn add_to(&self, lines: &mut Vec<String>, whole: &str, context: &Context<'_>) {
        let or_kernel =
            |words: &str| if context.has_kernel { String::new() } else { format!("; --kernel tells {words}") };
        let words = match (self.kind, self.thread) {
            (WaitKind::Unknown, _) => "; the recording does not say why".into(),
            (WaitKind::Preempted, Some(by)) => format!(", by {}", thread_words(by)),
            (WaitKind::Preempted, None) => format!(", by a thread that was not traced{}", or_kernel("which")),
            (WaitKind::Blocked, None) if self.by_interrupt => "; woken by an interrupt".into(),
            (WaitKind::Blocked, None) => or_kernel("who woke it"),
            (WaitKind::Parked, None) if self.candidates.is_none() => "; what readied it is not known".into(),
            (WaitKind::Parked, None) => "; no goroutine is seen to ready it, as with a timer or the network".into(),
            (WaitKind::Blocked | WaitKind::Parked, Some(waker)) => {
                let doubt = self.candidates.filter(|&candidates| candidates > 1);
                let doubt =
                    doubt.map(|candidates| format!(" (probably: it is the last of {candidates} that could have)"));
                let is_partial = self.kind == WaitKind::Parked && self.candidates.is_none();
                let doubt = doubt.or(is_partial.then(|| " (probably: a gap may hide another)".into()));
                let verb = if self.kind == WaitKind::Parked { "readied" } else { "woken" };
                lines.push(format!("  {verb} by {}{}", thread_words(waker), place(&waker.woke_from)));
                doubt.unwrap_or_default()
            }
        };
        lines.last_mut().into_iter().for_each(|line| line.push_str(&words));
        self.thread.into_iter().for_each(|thread| self.add_work(thread, lines, whole, context));
    }

    fn add_work(&self, thread: &OtherThread, lines: &mut Vec<String>, whole: &str, context: &Context<'_>) {
        let length = self.time.end - self.time.start;
        let share = |part: Nanos| percent(part.0.min(length.0), length.0);
        let missing = thread.missing_ns.filter(|missing| missing.0 > length.0 / 10);
        let missing = missing.map_or(String::new(), |missing| format!("; {} is not in the trace", share(missing)));
        if let Some(link) = &thread.wait {
            let state = match link.kind {
                WaitKind::Unknown => "off the CPU",
                WaitKind::Preempted => "preempted",
                WaitKind::Blocked => "blocked",
                WaitKind::Parked => "parked",
            };
            let own = link.time_ns.end - link.time_ns.start;
            let all = thread.off_cpu_ns.filter(|all| all.0 > own.0 + length.0 / 10);
            let all = all.map_or(String::new(), |all| format!(" (off the CPU for {} in all)", share(all)));
            lines.push(format!(
                "    which was {state} for {} of {whole}{all}{}{missing}",
                share(own),
                place(&link.stack)
            ));
            return Ending::of(link).add_to(lines, "that", context);
        }
        let Some(busiest) = thread.ran.first() else {
            return lines.last_mut().into_iter().for_each(|line| line.push_str(", whose work is not in the trace"));
        };
        let away = thread.off_cpu_ns.filter(|away| away.0 > length.0 / 10);
        let rest = away.map_or(String::new(), |away| format!("; {} was off the CPU", share(away))) + &missing;
        let is_vague = thread.goroutine.is_some() && thread.running_ns.0 < length.0 / 2;
        let rest = if is_vague { "; for the rest it was not on that thread".into() } else { rest };
        let is_shown = thread.running_in.brief.last() == Some(&busiest.function);
        let own = busiest.self_ns.filter(|own| !is_shown && own.0 > length.0 / 10);
        let own = own.map_or(String::new(), |own| format!(", with {} in {}", share(own), busiest.function));
        lines.push(format!(
            "    which ran for {} of {whole}{}{own}{rest}",
            share(thread.running_ns),
            place(&thread.running_in)
        ));
        let spaces = context.has_guests.then(|| format!(" --space {}", thread.spaces().map(Space::name).join(",")));
        let (spaces, start, end) = (spaces.unwrap_or_default(), seconds(self.time.start), seconds(self.time.end));
        let command =
            |input| format!("  ptscope report{input} --top 10 --tid {}{spaces} --time {start},{end}", thread.tid);
        lines.extend(context.input.map(command));
    }
}

pub fn wait_lines(waiting: &Waiting, names: &ShortNames<'_>, context: &Context<'_>) -> Vec<String> {
    let Waiting { kind, count: times, ns, function, from, thread, longest_ns, runnable_ns, .. } = waiting;
    let length = if *times == 1 { duration(*ns) } else { format!("{} times, {} in all", count(*times), duration(*ns)) };
    let from = from.as_ref().map_or(String::new(), |from| format!(", from {}", names.of(from)));
    let subject = if waiting.in_host { "in the host, its vCPU was " } else { "" };
    let mut lines = vec![match kind {
        WaitKind::Preempted => format!("{subject}preempted {length}"),
        WaitKind::Blocked => format!("{subject}blocked {length} in {}{from}", names.of(function)),
        _ => format!("{subject}off the CPU {length} in {}{from}", names.of(function)),
    }];
    let by_interrupt = waiting.woken_by_interrupt;
    let ending = Ending { kind: *kind, thread: thread.as_ref(), by_interrupt, candidates: None, time: longest_ns };
    ending.add_to(&mut lines, if *times == 1 { "that" } else { "the longest" }, context);
    if runnable_ns.0 >= ns.0 / 5 {
        lines.push(format!("  {} of the call's wait was for a CPU, after being woken", duration(*runnable_ns)));
    }
    lines
}

pub fn park_lines(link: &Link, context: &Context<'_>) -> Vec<String> {
    let mut lines = vec![format!("parked {}{}", duration(link.time_ns.end - link.time_ns.start), place(&link.stack))];
    Ending::of(link).add_to(&mut lines, "that", context);
    lines
}
