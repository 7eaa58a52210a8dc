//! What commands say of a FUNCTION that the user has named, and how they show names.

use anyhow::{Result, bail};
use clap::Args;

use super::input::Input;
use crate::analysis::{Inliner, busy_object_without_lines, inlined_report};
use crate::code::{Absence, Pattern};
use crate::profile::{Profile, Report};
use crate::session::Recording;
use crate::stacks::{Detail, Observer};

/// For the help of every command that takes a FUNCTION.
macro_rules! function_help {
    () => {
        "FUNCTION is a name as the source has it, with or without its parameters; a symbol; or a glob.\n\n"
    };
}
pub(super) use function_help;

#[derive(Clone, Copy, Debug, Args)]
pub struct Naming {
    /// Show C++ and Rust names whole, with template arguments and parameters
    #[arg(long)]
    pub full_names: bool,
    /// Show inlined functions as frames of their own, which takes debug information
    #[arg(long)]
    pub inline: bool,
}

impl Naming {
    /// What to decode `recording` with, for a view that needs `detail` without inlined functions.
    pub fn prepare(self, recording: &Recording, detail: Detail) -> Detail {
        match self.inline {
            false => detail,
            // Counting instructions is far cheaper than following lines, but knows nothing of stacks.
            true if detail.has_stacks() || recording.has_region() => detail.with_lines(),
            true => detail.with_instructions(),
        }
    }

    /// Decodes `recording` for an observer of all stays.
    pub fn follow_stays(self, input: &Input, recording: &Recording, observer: &mut dyn Observer) -> Profile {
        match self.inline {
            true => input.decode(recording, Detail::ALL_CALLS.with_lines(), &mut Inliner::new(observer)),
            false => input.decode(recording, Detail::ALL_CALLS, observer),
        }
    }

    pub fn report(self, profile: &mut Profile, is_json: bool) -> Report {
        let mut report = if self.inline { inlined_report(profile) } else { profile.report() };
        if !is_json {
            self.apply(&mut report);
        }
        if self.inline
            && let Some(object) = busy_object_without_lines(profile, &report)
        {
            report.warnings.push(format!(
                "{object} has no debug information, so its inlined functions are not known; build it with -g, or install its debug package"
            ));
        }
        report
    }

    /// Prepares `report` for people to read.
    pub fn apply(self, report: &mut Report) {
        if self.full_names {
            report.use_full_names();
        }
    }
}

/// `is_whole` says whether all that ran was seen, so that a function which was not seen did not run.
pub fn absence_words(pattern: &Pattern, absence: &Absence, is_whole: bool) -> String {
    let name = &pattern.text;
    match absence {
        Absence::NotRun { object } if is_whole => format!("{name} is in {object}, and was never called"),
        Absence::NotRun { object } => {
            format!("{name} is in {object}, and did not run in the part that was decoded; it may have in the rest")
        }
        Absence::Inlined { object, has_own_code } => {
            let how =
                if *has_own_code { "is inlined, and its one separate copy did not run" } else { "is only inlined" };
            format!(
                "{name} in {object} {how}, so no call of it can be seen; name a function that uses it, \
                 or build it with noinline; `ptscope report --inline` counts its instructions"
            )
        }
        Absence::NoSymbol { nearest, without_debug_info } => {
            let hint = match &nearest[..] {
                [] => "`ptscope report` lists the functions that ran".into(),
                _ => format!("did you mean {}?", nearest.join(" or ")),
            };
            let doubt = without_debug_info
                .as_ref()
                .filter(|_| nearest.is_empty())
                .map(|object| format!(" (it may be stripped or inlined, since {object} has no debug information)"));
            format!("no such symbol: {name}{}; {hint}", doubt.unwrap_or_default())
        }
    }
}

/// Fails unless `pattern` names a function that ran. Returns what the user should know of those that it names.
pub fn look_up(pattern: &Pattern, profile: &mut Profile, report: &Report) -> Result<Vec<String>> {
    const MAX_NOTES: usize = 10;
    let functions = profile.functions_named(pattern);
    if functions.is_empty() {
        let absence = Absence::of(pattern, &profile.catalog.objects());
        bail!(absence_words(pattern, &absence, report.gaps.is_empty() && profile.is_unlimited()));
    }
    let mut notes: Vec<String> = functions.into_iter().filter_map(|id| profile.catalog.function(id).note()).collect();
    notes.sort();
    notes.dedup();
    notes.truncate(MAX_NOTES);
    Ok(notes)
}
