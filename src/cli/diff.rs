//! `ptscope diff`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::arguments::{Decoding, Under};
use super::input::{Input, Spaces};
use super::names::{Naming, function_help};
use super::output::{say, stdout};
use super::values;
use crate::analysis::{FunctionChange, changes};
use crate::profile::{Report, Totals};
use crate::session::begin_reading;
use crate::stacks::Detail;
use crate::view::diff::{difference, growth, lines};
use crate::view::format::counted;
use crate::view::{table, write_json};

const REGRESSION: u8 = 3;

/// Compare two recordings, and list the functions whose instructions and calls have changed most
#[derive(Debug, Args)]
#[command(after_help = concat!(function_help!(), "\
Examples:
  ptscope record --no-aslr -o old.data -- ./old/app && ptscope record --no-aslr -o new.data -- ./new/app
  ptscope diff old.data new.data
  ptscope diff --under main --fail-above 2% old.data new.data"))]
pub struct Arguments {
    /// A recording or a perf.data file
    old: PathBuf,
    /// The one to compare with it
    new: PathBuf,
    /// Exit with status 3 if the instructions have grown by more than this, such as 2%
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    fail_above: Option<f64>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    /// Show the N largest changes
    #[arg(long, value_name = "N", default_value = "15", conflicts_with = "json")]
    top: usize,
    #[command(flatten)]
    under: Under,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    spaces: Spaces,
    #[command(flatten)]
    decoding: Decoding,
}

#[derive(Serialize)]
struct Sides<T> {
    old: T,
    new: T,
}

#[derive(Serialize)]
struct Findings {
    version: u32,
    totals: Sides<Totals>,
    functions: Vec<FunctionChange>,
    warnings: Vec<String>,
}

impl Arguments {
    /// Also returns what was traced, and whether the kernel was.
    fn read(&self, path: &Path) -> Result<(Report, String, bool)> {
        let input = Input::of(path, self.under.clone(), self.decoding.clone(), self.spaces.space.clone());
        let recording = input.open_flow()?;
        let detail = self.naming.prepare(&recording, Detail::FUNCTIONS);
        let mut profile = input.decode(&recording, detail, &mut ());
        Ok((self.naming.report(&mut profile, self.json), profile.setup.target, profile.setup.traces_kernel))
    }
}

/// Why the counts of `side` may be too low or wrong.
fn doubts(side: &str, path: &Path, report: &Report) -> Vec<String> {
    let mut doubts: Vec<String> = report.warnings.iter().map(|warning| format!("{side}: {warning}")).collect();
    if !report.gaps.is_empty() {
        let gaps = counted(report.gaps.iter().map(|gap| gap.count).fold(0, u64::saturating_add), "gap");
        let command = format!("ptscope report -i {}", path.display());
        doubts.push(format!(
            "{side} has {gaps}, so its counts are too low and a change may not be real; see `{command}`"
        ));
    }
    doubts
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let recordings = [arguments.old.as_path(), &arguments.new];
    begin_reading(recordings.into_iter().chain(arguments.decoding.inputs()).collect(), &[])?;
    let (old, old_target, old_has_kernel) = arguments.read(&arguments.old)?;
    let (new, new_target, new_has_kernel) = arguments.read(&arguments.new)?;
    for (path, report) in [(&arguments.old, &old), (&arguments.new, &new)] {
        ensure!(
            report.totals.instructions != 0,
            "{} has no instructions to compare; see `ptscope report` of it, and check --under and --space",
            path.display()
        );
    }
    let mut warnings = [doubts("OLD", &arguments.old, &old), doubts("NEW", &arguments.new, &new)].concat();
    if old_has_kernel != new_has_kernel && arguments.spaces.space.is_empty() {
        warnings.push("only one side has traced the kernel; compare the rest with --space user".into());
    }
    let totals = Sides { old: old.totals, new: new.totals };
    let findings = Findings { version: 1, totals, functions: changes(&old, &new), warnings };

    let mut out = stdout();
    let written = match arguments.json {
        true => write_json(&mut out, &findings),
        false => write(&mut out, &findings, [&old_target, &new_target], arguments.top),
    };
    let written = written.and_then(|()| out.flush());
    findings.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));

    // The gate holds even if nobody reads the table to its end.
    let (old, new) = (old.totals.instructions, new.totals.instructions);
    match arguments.fail_above.filter(|&limit| 100.0 * (new as f64 - old as f64) > limit * old as f64) {
        Some(limit) => {
            say(format_args!("the instructions have grown by {}, past {limit}%", &growth(old, new, old)[1..]))
        }
        None => return Ok(written.map(|()| 0)?),
    }
    Ok(REGRESSION)
}

fn write(out: &mut impl Write, findings: &Findings, targets: [&str; 2], top: usize) -> io::Result<()> {
    let (old, new) = (findings.totals.old.instructions, findings.totals.new.instructions);
    writeln!(out, "old: {} in {}", counted(old, "instruction"), targets[0])?;
    writeln!(out, "new: {} in {}", counted(new, "instruction"), targets[1])?;
    writeln!(out, "change: {} ({})", difference(old, new), growth(old, new, old))?;
    match &lines(&findings.functions, old)[..] {
        [_] => writeln!(out, "no function has changed"),
        lines => table::write_lines(out, lines, top),
    }
}
