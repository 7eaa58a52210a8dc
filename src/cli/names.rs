//! How commands show names.

use clap::Args;

use super::input::Input;
use crate::analysis::{Inliner, busy_object_without_lines, inlined_report};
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

    /// Decodes `recording` for an observer of all slices.
    pub fn follow_slices(self, input: &Input, recording: &Recording, observer: &mut dyn Observer) -> Profile {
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
