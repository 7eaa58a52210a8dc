//! `ptscope explain`

use std::io::Write;

use anyhow::{Context, Result};
use clap::Args;

use super::chain::Follower;
use super::input::{Input, clock};
use super::look_up::{follow_to_async_body, look_up};
use super::names::{Naming, function_help};
use super::output::{quoted, say, stdout, tell_caveats};
use crate::analysis::{Comparer, Comparison};
use crate::code::Pattern;
use crate::profile::Report;
use crate::session::Recording;
use crate::stream::{Setup, printable, printable_path};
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
    let explained = Explained::new(&input.open_flow()?, function, *naming, input)?;
    explained.notes.iter().for_each(say);
    let mut out = stdout();
    if *json {
        write_json(&mut out, &explained.comparison)?;
    } else {
        writeln!(out, "{}", explained.lines(input).join("\n"))?;
    }
    out.flush()?;
    tell_caveats(&explained.report);
    Ok(())
}

pub(super) struct Explained {
    pub comparison: Comparison,
    /// What there is to know about the function that was named.
    pub notes: Vec<String>,
    report: Report,
    function: Pattern,
    setup: Setup,
}

impl Explained {
    pub fn new(recording: &Recording, function: &Pattern, naming: Naming, input: &Input) -> Result<Explained> {
        let mut function = function.clone();
        let compare = |function: &Pattern| {
            let mut comparer =
                Comparer::new(function.clone(), clock(recording, "explain")?, recording.setup.resolution());
            anyhow::Ok((naming.follow_slices(input, recording, &mut comparer), comparer))
        };
        let (mut profile, mut comparer) = compare(&function)?;
        let of_async =
            recording.can_be_read_again().then(|| follow_to_async_body(&mut function, &mut profile)).flatten();
        if of_async.is_some() {
            (profile, comparer) = compare(&function)?;
        }
        let report = naming.report(&mut profile, false);
        let notes = of_async.into_iter().chain(look_up(&function, &mut profile, &report)?).collect();
        let mut comparison = comparer.finish(&mut profile.catalog).with_context(|| {
            format!(
                "no call of {} begins in the trace; record for longer, or name a function that it calls",
                function.text
            )
        })?;
        Follower { recording, jobs: input.decoding.jobs(), naming }.follow(&mut comparison);
        Ok(Explained { comparison, notes, report, function, setup: profile.setup })
    }

    /// The commands that they suggest have the flags of `input`.
    pub fn lines(&self, input: &Input) -> Vec<String> {
        let path = input.source.input.as_ref().map(|path| format!(" -i {}", quoted(&printable_path(path))));
        let guests = input.decoding.guest.iter().map(|(hypervisor, path)| {
            let prefix = hypervisor.map_or(String::new(), |pid| format!("{pid}="));
            format!(" --guest {prefix}{}", quoted(&printable_path(path)))
        });
        let flags: String = path.into_iter().chain(guests).chain([input.hiding.flags()]).collect();
        let function = quoted(&printable(self.function.text.as_bytes()));
        let (has_kernel, has_guests) = (self.setup.traces_kernel, !self.setup.vcpus.is_empty());
        let context = chain::Context { input: Some(&flags), function: &function, has_kernel, has_guests };
        explanation::lines(&self.comparison, &self.report, &context)
    }
}
