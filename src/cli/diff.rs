//! `ptscope diff`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::arguments::{Decoding, Hiding, Under};
use super::input::{Input, Spaces};
use super::names::{Naming, function_help};
use super::output::{say, stdout};
use super::values;
use crate::analysis::{FunctionChange, Side, Verdict, changes, verdict};
use crate::profile::{Report, Totals};
use crate::session::begin_reading;
use crate::stacks::Detail;
use crate::view::diff::{difference, growth, lines};
use crate::view::format::counted;
use crate::view::{table, write_json};

const REGRESSION: u8 = 3;
const UNDECIDED: u8 = 4;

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
    /// Exit with status 3 if the instructions have grown by more than this, such as 2%, and with 4 if the recordings do
    /// not settle that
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
    hiding: Hiding,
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
    /// Whether gaps or unknown callers may hide instructions.
    is_lower_bound: Sides<bool>,
    /// `None` without `--fail-above`.
    verdict: Option<Verdict>,
    functions: Vec<FunctionChange>,
    warnings: Vec<String>,
}

/// One of the two recordings.
struct Read {
    report: Report,
    side: Side,
    target: String,
    has_kernel: bool,
}

impl Arguments {
    fn read(&self, path: &Path) -> Result<Read> {
        let input = Input::of(path, self.under.clone(), self.decoding.clone(), self.spaces.space.clone());
        let input = Input { hiding: self.hiding.clone(), ..input };
        let recording = input.open_flow()?;
        let detail = self.naming.prepare(&recording, Detail::FUNCTIONS);
        let mut profile = input.decode(&recording, detail, &mut ());
        let report = self.naming.report(&mut profile, self.json);
        ensure!(
            report.totals.instructions != 0 || self.fail_above.is_some(),
            "{} has no instructions to compare; see `ptscope report` of it, and check --under and --space",
            path.display()
        );
        let side = Side::new(&profile, &report);
        Ok(Read { report, side, target: profile.setup.target, has_kernel: profile.setup.traces_kernel })
    }
}

impl Read {
    fn is_lower_bound(&self) -> bool {
        !self.report.gaps.is_empty() || self.report.totals.undecided_instructions != 0
    }

    /// `1,200 instructions in ./app`, with what makes that a lower bound.
    fn total_words(&self) -> String {
        let total = format!("{} in {}", counted(self.report.totals.instructions, "instruction"), self.target);
        match self.report.gaps.iter().map(|gap| gap.count).fold(0, u64::saturating_add) {
            _ if !self.is_lower_bound() => total,
            0 => format!("at least {total}, with unknown callers"),
            gaps => format!("at least {total}, with {}", counted(gaps, "gap")),
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let recordings = [arguments.old.as_path(), &arguments.new];
    begin_reading(recordings.into_iter().chain(arguments.decoding.inputs()).collect(), &[])?;
    let (old, new) = (arguments.read(&arguments.old)?, arguments.read(&arguments.new)?);
    let of_side =
        |name: &str, read: &Read| Vec::from_iter(read.report.warnings.iter().map(|text| format!("{name}: {text}")));
    let mut warnings = [of_side("OLD", &old), of_side("NEW", &new)].concat();
    if old.has_kernel != new.has_kernel && arguments.spaces.space.is_empty() {
        warnings.push("only one side has traced the kernel; compare the rest with --space user".into());
    }
    let findings = Findings {
        version: 1,
        totals: Sides { old: old.report.totals, new: new.report.totals },
        is_lower_bound: Sides { old: old.is_lower_bound(), new: new.is_lower_bound() },
        verdict: arguments.fail_above.map(|limit| verdict(&old.side, &new.side, limit)),
        functions: changes(&old.report, &new.report),
        warnings,
    };

    let mut out = stdout();
    let written = match arguments.json {
        true => write_json(&mut out, &findings),
        false => write(&mut out, &findings, [&old, &new], arguments.top),
    };
    let written = written.and_then(|()| out.flush());
    findings.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));

    // The gate holds even if nobody reads the table to its end.
    let (old, new) = (old.report.totals.instructions, new.report.totals.instructions);
    match findings.verdict.zip(arguments.fail_above) {
        Some((Verdict::Fail, limit)) => {
            say(format_args!("the instructions have grown by {}, past {limit}%", &growth(old, new, old)[1..]));
            Ok(REGRESSION)
        }
        Some((Verdict::Undecided { reasons }, _)) => {
            let reasons = reasons.join("; ");
            say(format_args!(
                "--fail-above cannot be decided: {reasons}. See `ptscope report` of each, and record again"
            ));
            Ok(UNDECIDED)
        }
        Some((Verdict::Pass, _)) | None => Ok(written.map(|()| 0)?),
    }
}

fn write(out: &mut impl Write, findings: &Findings, sides: [&Read; 2], top: usize) -> io::Result<()> {
    let (old, new) = (findings.totals.old.instructions, findings.totals.new.instructions);
    writeln!(out, "old: {}\nnew: {}", sides[0].total_words(), sides[1].total_words())?;
    let heading = if sides.into_iter().any(Read::is_lower_bound) { "change in what was decoded" } else { "change" };
    writeln!(out, "{heading}: {} ({})", difference(old, new), growth(old, new, old))?;
    match &lines(&findings.functions, old)[..] {
        [_] => writeln!(out, "no function has changed"),
        lines => table::write_lines(out, lines, top),
    }
}
