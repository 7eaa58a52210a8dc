//! `ptscope explain`

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::Args;

use super::input::{Input, clock};
use super::look_up::{follow_to_async_body, look_up};
use super::names::{Naming, function_help};
use super::output::{quoted, say, stdout, tell_caveats};
use crate::analysis::{Comparer, Meanwhile, Waiting};
use crate::code::Pattern;
use crate::session::Recording;
use crate::stacks::Detail;
use crate::stream::{printable, printable_path};
use crate::view::{explanation, write_json};

/// Set a function's slowest call beside a typical one, and say what makes up the difference
#[derive(Debug, Args)]
#[command(after_help = concat!(function_help!(), "\
Example:
  ptscope record --when 'handle_request > 2ms' -p $(pidof server)
  ptscope explain handle_request"))]
pub struct Arguments {
    /// Of several that it names, the one with the slowest call is explained
    function: Pattern,

    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    naming: Naming,

    #[command(flatten)]
    input: Input,
}

/// For so many waits, the other thread's flow is decoded again.
const MAX_LOOKS: usize = 3;

fn add_work_of_other_thread(waiting: &mut Waiting, recording: &Recording, jobs: NonZeroUsize, naming: Naming) {
    const MAX_FUNCTIONS: usize = 5;
    let Some(thread) = &mut waiting.thread else { return };
    let detail = if naming.inline { Detail::LINES } else { Detail::FUNCTIONS };
    let spaces = if !recording.setup.vcpus.is_empty() { &thread.spaces()[..] } else { &[] };
    let Some(part) = recording.glimpse(thread.tid, spaces, waiting.longest_ns.clone()) else { return };
    let mut profile = part.decode(jobs, detail, &mut ());
    let mut functions = naming.report(&mut profile, false).functions;
    functions.retain(|function| function.instructions != 0);
    functions.sort_by_key(|function| std::cmp::Reverse(function.self_ns));
    let busiest = functions.into_iter().take(MAX_FUNCTIONS);
    thread.ran = busiest
        .map(|row| Meanwhile { function: row.short_name, instructions: row.instructions, self_ns: row.self_ns })
        .collect();
}

pub fn run(Arguments { function, json, naming, input }: &Arguments) -> Result<()> {
    input.begin_reading()?;
    let recording = input.open_flow()?;
    let function = &mut function.clone();
    let compare = |function: &Pattern| {
        let mut comparer = Comparer::new(function.clone(), clock(&recording, "explain")?, recording.setup.resolution());
        anyhow::Ok((naming.follow_slices(input, &recording, &mut comparer), comparer))
    };
    let (mut profile, mut comparer) = compare(function)?;
    if let Some(note) = recording.can_be_read_again().then(|| follow_to_async_body(function, &mut profile)).flatten() {
        say(note);
        (profile, comparer) = compare(function)?;
    }
    let report = naming.report(&mut profile, false);
    look_up(function, &mut profile, &report)?.iter().for_each(say);
    let mut comparison = comparer.finish(&mut profile.catalog).with_context(|| {
        format!("no call of {} begins in the trace; record for longer, or name a function that it calls", function.text)
    })?;
    let has_guests = !profile.setup.vcpus.is_empty();
    for waiting in comparison.waits.iter_mut().take(MAX_LOOKS) {
        add_work_of_other_thread(waiting, &recording, input.decoding.jobs(), *naming);
    }

    let mut out = stdout();
    if *json {
        write_json(&mut out, &comparison)?;
    } else {
        let path = input.source.input.as_ref().map(|path| format!(" -i {}", quoted(&printable_path(path))));
        let guests = input.decoding.guest.iter().map(|(hypervisor, path)| {
            let prefix = hypervisor.map_or(String::new(), |pid| format!("{pid}="));
            format!(" --guest {prefix}{}", quoted(&printable_path(path)))
        });
        let flags: String = path.into_iter().chain(guests).chain([input.hiding.flags()]).collect();
        let function = quoted(&printable(function.text.as_bytes()));
        let has_kernel = profile.setup.traces_kernel;
        let context = explanation::Context { input: &flags, function: &function, has_kernel, has_guests };
        writeln!(out, "{}", explanation::lines(&comparison, &report, &context).join("\n"))?;
    }
    out.flush()?;
    tell_caveats(&report);
    Ok(())
}
