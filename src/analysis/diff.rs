//! What has changed between two reports, function by function.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::code::{Language, Space, short_names};
use crate::profile::{FunctionTotals, Report};
use crate::units::ObjectAddress;

/// What a function ran on one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Work {
    pub instructions: u64,
    /// `None` for a function that was inlined.
    pub calls: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Same,
    Changed,
    /// It ran only in the new recording.
    New,
    Vanished,
}

#[derive(Clone, Debug, Serialize)]
pub struct FunctionChange {
    pub name: String,
    pub short_name: String,
    #[serde(skip)]
    language: Language,
    /// As the new side has it, unless it has vanished.
    pub object: String,
    pub space: Space,
    pub status: Status,
    pub old: Work,
    pub new: Work,
}

impl FunctionChange {
    /// In instructions, and then in calls.
    fn size(&self) -> (u64, u64) {
        let calls = self.old.calls.zip(self.new.calls).map_or(0, |(old, new)| old.abs_diff(new));
        (self.old.instructions.abs_diff(self.new.instructions), calls)
    }
}

fn file_name(function: &FunctionTotals) -> &str {
    function.object.rsplit('/').next().unwrap_or_default()
}

/// The name that the function would have in any build.
fn lasting_name(function: &FunctionTotals, shared_builds: &BTreeSet<&str>) -> String {
    // The compiler numbers its copies of a function anew each time. A part or a cold part is no copy.
    const COPIES: [&str; 6] = [".constprop.", ".isra.", ".llvm.", ".lto_priv.", ".specialized.", ".__uniq."];
    let mut name = function.name.clone();
    if let Some(offset) = name.strip_prefix(file_name(function)).filter(|rest| rest.starts_with("+0x")) {
        let is_same_code = function.build_id.as_deref().is_some_and(|build| shared_builds.contains(build));
        return if is_same_code { format!("{}{offset}", file_name(function)) } else { "[code without symbols]".into() };
    }
    // A lambda is named by its line, which any edit above it changes.
    while let Some(start) = name.find("{lambda@") {
        let rest = name[start + "{lambda@".len()..].trim_start_matches(|character: char| character.is_ascii_digit());
        name = format!("{}{{lambda{rest}", &name[..start]);
    }
    for suffix in COPIES {
        while let Some(start) = name.find(suffix) {
            let rest = name[start + suffix.len()..].trim_start_matches(|character: char| character.is_ascii_digit());
            name = format!("{}{rest}", &name[..start]).replace(" [clone ]", "");
        }
    }
    name
}

/// The addresses of the functions that have each name in each file, in order. Static functions can share a name.
fn namesakes(report: &Report) -> BTreeMap<(&str, &str), BTreeSet<ObjectAddress>> {
    let mut namesakes = BTreeMap::<_, BTreeSet<_>>::new();
    for function in report.functions.iter().filter(|function| !function.is_inlined()) {
        namesakes.entry((&*function.name, file_name(function))).or_default().insert(function.address);
    }
    namesakes
}

/// The largest change first. Functions are matched by name, and by their object's file name if both sides have that.
/// Inlined copies count with the real function, since another build may inline it elsewhere.
pub fn changes(old: &Report, new: &Report) -> Vec<FunctionChange> {
    fn shared(sides: [&Report; 2], of: fn(&FunctionTotals) -> Option<&str>) -> BTreeSet<&str> {
        let [old, new] = sides.map(|side| side.functions.iter().filter_map(of).collect::<BTreeSet<_>>());
        &old & &new
    }
    let files = shared([old, new], |function| Some(file_name(function)));
    let builds = shared([old, new], |function| function.build_id.as_deref());

    let namesakes = [old, new].map(namesakes);
    // If both sides have equally many of one name, they are matched in the order of their addresses.
    let rank = |function: &FunctionTotals, side: usize| {
        let [own, other] = [side, 1 - side].map(|side| namesakes[side].get(&(&*function.name, file_name(function))));
        let own = own.filter(|own| !function.is_inlined() && other.is_some_and(|other| other.len() == own.len()));
        own.map_or(0, |own| own.range(..function.address).count())
    };

    let mut rows = BTreeMap::<_, (&FunctionTotals, [Option<Work>; 2])>::new();
    for (side, report) in [old, new].into_iter().enumerate() {
        for function in
            report.functions.iter().filter(|function| function.instructions + function.calls.unwrap_or(0) != 0)
        {
            let key = (
                lasting_name(function, &builds),
                (files.get(file_name(function)), rank(function, side)),
                function.space,
            );
            let (latest, sides) = rows.entry(key).or_insert((function, [None; 2]));
            if sides[side].is_none() {
                *latest = function;
            }
            let work = sides[side].get_or_insert(Work { instructions: 0, calls: Some(0) });
            work.instructions += function.instructions;
            work.calls = work.calls.zip(function.calls).map(|(sum, calls)| sum + calls);
        }
    }

    let change = |((name, _, space), (function, sides)): ((String, _, _), (&FunctionTotals, [Option<Work>; 2]))| {
        let status = match sides {
            [None, _] => Status::New,
            [_, None] => Status::Vanished,
            [old, new] if old == new => Status::Same,
            _ => Status::Changed,
        };
        let [old, new] = sides.map(|work| work.unwrap_or(Work { instructions: 0, calls: Some(0) }));
        let (language, object) = (function.language, function.object.clone());
        FunctionChange { name, short_name: String::new(), language, object, space, status, old, new }
    };
    let mut changes: Vec<FunctionChange> = rows.into_iter().map(change).collect();
    let names = short_names(changes.iter().map(|change| (&*change.name, change.language)));
    changes.iter_mut().zip(names).for_each(|(change, short_name)| change.short_name = short_name);
    changes.sort_by_key(|change| std::cmp::Reverse(change.size()));
    changes
}
