//! What commands say of a FUNCTION that the user has named.

use anyhow::{Result, bail};

use crate::code::{Absence, Pattern};
use crate::profile::{Profile, Report};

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
        Absence::NoSymbol { for_scripts: Some(advice), nearest, .. } if nearest.is_empty() => {
            format!("no such symbol: {name}; {advice}")
        }
        Absence::NoSymbol { nearest, without_debug_info, .. } => {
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

/// A Rust `async fn` only makes a future. Its body is a function of its own, with a closure's name. If `pattern` names
/// such a function, this makes it name the body, and says so. The recording must then be decoded again.
pub fn follow_to_async_body(pattern: &mut Pattern, profile: &mut Profile) -> Option<String> {
    let bodies = ["{{closure}}", "{closure#0}"].map(|last| Pattern::from(&*format!("{}::{last}", pattern.text)));
    let named = |body: Pattern| Some((*profile.functions_named(&body).first()?, body));
    let (function, body) = bodies.into_iter().filter(|_| !pattern.text.contains('*')).find_map(named)?;
    let kind = match profile.catalog.is_async_body(function) {
        Some(true) => "is an async fn",
        None if profile.functions_named(pattern).is_empty() => "is taken for an async fn, since only its closure ran",
        _ => return None,
    };
    let note =
        format!("{} {kind}; each call of {} is one poll, without the time between polls", pattern.text, body.text);
    *pattern = body;
    Some(note)
}

/// Fails unless `pattern` names a function that ran. Returns what the user should know of those that it names.
pub fn look_up(pattern: &Pattern, profile: &mut Profile, report: &Report) -> Result<Vec<String>> {
    const MAX_NOTES: usize = 10;
    let functions = profile.functions_named(pattern);
    if functions.is_empty() {
        let absence = Absence::of(pattern, &profile.catalog.objects());
        bail!(absence_words(pattern, &absence, report.gaps.is_empty() && profile.is_unlimited()));
    }
    if functions.iter().all(|&id| profile.catalog.function(id).is_hidden) && profile.selection.visibility.is_some() {
        bail!("{} is hidden; take it out of --hide, or add it to --only", pattern.text);
    }
    let mut notes: Vec<String> = functions.into_iter().filter_map(|id| profile.catalog.function(id).note()).collect();
    notes.sort();
    notes.dedup();
    notes.truncate(MAX_NOTES);
    Ok(notes)
}
