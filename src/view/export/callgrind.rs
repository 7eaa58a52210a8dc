//! Callgrind's format, which KCachegrind and `callgrind_annotate` read: costs by line, and by call edge.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::analysis::LineTree;
use crate::code::SourceLine;
use crate::pt::clock::Conversion;
use crate::stacks::Counts;

/// What the format calls a file or an object that is not known.
const UNKNOWN: &str = "???";

/// The format tells functions apart by their object, their file and their name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Function<'a> {
    object: &'a str,
    file: &'a str,
    name: &'a str,
    first_line: u32,
}

#[derive(Default)]
struct LineCosts<'a> {
    own: Counts,
    /// The calls of each, and all that ran in them.
    callees: BTreeMap<Function<'a>, Counts>,
}

/// Gives each name a number, so that none is mistaken for one, whatever it starts with.
#[derive(Default)]
struct Names<'a>(FxHashMap<&'a str, usize>);

impl<'a> Names<'a> {
    fn refer(&mut self, name: &'a str) -> String {
        let next = self.0.len() + 1;
        match *self.0.entry(name).or_insert(next) {
            number if number == next => format!("({number}) {name}"),
            number => format!("({number})"),
        }
    }
}

/// The function of each position, unless that is a thread or a marker.
fn functions(tree: &LineTree) -> Vec<Option<Function<'_>>> {
    let mut first_lines = FxHashMap::<_, &SourceLine>::default();
    for position in &tree.positions {
        if let Some((function, line)) = position.frame.function.as_ref().zip(position.line.as_ref()) {
            first_lines.entry(Arc::as_ptr(function)).or_insert(line);
        }
    }
    let positions = tree.positions.iter().map(|position| {
        let function = position.frame.function.as_ref()?;
        let first = first_lines.get(&Arc::as_ptr(function));
        Some(Function {
            object: &function.object,
            file: first.map_or(UNKNOWN, |line| &line.file),
            name: &position.frame.name,
            first_line: first.map_or(0, |line| line.number),
        })
    });
    positions.collect()
}

fn costs(tree: &LineTree) -> BTreeMap<Function<'_>, BTreeMap<Option<&SourceLine>, LineCosts<'_>>> {
    let functions = functions(tree);
    let has_cost = |&counts: &Counts| Counts { untraced: Default::default(), ..counts } != Counts::default();
    let mut costs = BTreeMap::<_, BTreeMap<_, LineCosts<'_>>>::new();
    for (node, inclusive) in tree.nodes.iter().zip(tree.inclusive()).filter(|(_, counts)| has_cost(counts)) {
        let Some(function) = functions[node.position as usize] else { continue };
        let line_of = |position: u32| tree.positions[position as usize].line.as_ref();
        costs.entry(function).or_default().entry(line_of(node.position)).or_default().own.add(node.counts);
        let site = node.parent.map(|parent| tree.nodes[parent as usize].position);
        if let Some((site, caller)) = site.and_then(|site| Some((site, functions[site as usize]?))) {
            let callees = &mut costs.entry(caller).or_default().entry(line_of(site)).or_default().callees;
            callees.entry(function).or_default().add(Counts { calls: node.counts.calls, ..inclusive });
        }
    }
    costs
}

/// `comments` go into the file as they are.
pub fn write(
    out: &mut impl Write,
    tree: &LineTree,
    target: &str,
    clock: Option<Conversion>,
    comments: &[String],
) -> io::Result<()> {
    writeln!(out, "# callgrind format\nversion: 1\ncreator: ptscope {}\ncmd: {target}", env!("CARGO_PKG_VERSION"))?;
    for comment in comments {
        writeln!(out, "desc: Trace: {comment}")?;
    }
    // Readers take the cost of an edge without calls for the caller's own.
    writeln!(out, "desc: Calls: an edge with no known call, such as one to inlined code, is written with one")?;
    writeln!(out, "positions: line\nevent: Ir : Instructions")?;
    writeln!(out, "{}", if clock.is_some() { "event: ns : Nanoseconds\nevents: Ir ns" } else { "events: Ir" })?;
    let nanos = |counts: &Counts| clock.map_or(0, |clock| clock.span(counts.ticks).0);
    let events = |instructions: u64, nanos: u64| match clock {
        Some(_) => format!("{instructions} {nanos}"),
        None => instructions.to_string(),
    };

    let [mut objects, mut files, mut names] = [(); 3].map(|()| Names::default());
    let mut totals = (0, 0);
    for (function, lines) in costs(tree) {
        write!(out, "\nob={}\nfl={}\n", objects.refer(function.object), files.refer(function.file))?;
        writeln!(out, "fn={}", names.refer(function.name))?;
        let mut current_file = function.file;
        for (line, LineCosts { own, callees }) in lines {
            let (file, number) = line.map_or((function.file, 0), |line| (&line.file, line.number));
            if std::mem::replace(&mut current_file, file) != file {
                writeln!(out, "{}={}", if file == function.file { "fe" } else { "fi" }, files.refer(file))?;
            }
            writeln!(out, "{number} {}", events(own.instructions, nanos(&own)))?;
            totals = (totals.0 + own.instructions, totals.1 + nanos(&own));
            for (callee, counts) in callees {
                writeln!(out, "cob={}\ncfi={}", objects.refer(callee.object), files.refer(callee.file))?;
                writeln!(out, "cfn={}\ncalls={} {}", names.refer(callee.name), counts.calls.max(1), callee.first_line)?;
                writeln!(out, "{number} {}", events(counts.instructions, nanos(&counts)))?;
            }
        }
    }
    writeln!(out, "\ntotals: {}", events(totals.0, totals.1))
}
