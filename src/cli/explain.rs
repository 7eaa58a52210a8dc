//! `ptscope explain`

use std::io::Write;

use anyhow::{Context, Result};
use clap::Args;

use super::chain::Follower;
use super::input::{Input, clock};
use super::look_up::{follow_to_async_body, look_up};
use super::names::{Naming, function_help};
use super::output::{quoted, say, stdout, tell_caveats};
use crate::analysis::Comparer;
use crate::code::Pattern;
use crate::stream::{printable, printable_path};
use crate::view::{chain, explanation, write_json};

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
    Follower { recording: &recording, jobs: input.decoding.jobs(), naming: *naming }.follow(&mut comparison);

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
        let context = chain::Context { input: Some(&flags), function: &function, has_kernel, has_guests };
        writeln!(out, "{}", explanation::lines(&comparison, &report, &context).join("\n"))?;
    }
    out.flush()?;
    tell_caveats(&report);
    Ok(())
}
