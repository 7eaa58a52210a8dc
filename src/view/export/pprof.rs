//! pprof's profile.proto, compressed with gzip. The messages hold only the fields that we use.

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use crate::analysis::{LineTree, Position, Weight};
use crate::stacks::Counts;
use crate::stream::Setup;

/// A part of the `Profile` message. Protobuf merges messages that follow one another, so each sample is written as a
/// part of its own, and the samples are never all in memory.
#[derive(Message)]
struct Fragment {
    #[prost(message, repeated, tag = 1)]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = 3)]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
    #[prost(uint64, repeated, tag = 13)]
    comments: Vec<u64>,
    #[prost(uint64, tag = 14)]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = 1)]
    kind: u64,
    #[prost(uint64, tag = 2)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// The innermost first.
    #[prost(uint64, repeated, tag = 1)]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = 2)]
    values: Vec<u64>,
}

/// An object. It says that its locations have all their names, so that pprof does not look for the file.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 5)]
    file: u64,
    #[prost(uint64, tag = 6)]
    build_id: u64,
    #[prost(bool, tag = 7)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping: u64,
    /// The innermost first. All but the last were inlined.
    #[prost(message, repeated, tag = 4)]
    lines: Vec<Line>,
}

#[derive(Clone, Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function: u64,
    #[prost(uint64, tag = 2)]
    number: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    name: u64,
    #[prost(uint64, tag = 4)]
    file: u64,
}

/// The tables that samples refer to, with the id of what is in them.
#[derive(Default)]
struct Tables<'a> {
    part: Fragment,
    mappings: FxHashMap<&'a str, u64>,
    functions: FxHashMap<(&'a str, &'a str), u64>,
    /// By position, and the location into which that was inlined.
    locations: FxHashMap<(u32, Option<u64>), u64>,
}

impl Fragment {
    /// Adds `text` to the string table, and returns its index.
    fn string(&mut self, text: &str) -> u64 {
        self.strings.push(text.to_owned());
        self.strings.len() as u64 - 1
    }
}

impl<'a> Tables<'a> {
    fn mapping(&mut self, function: &'a crate::code::Function) -> u64 {
        *self.mappings.entry(&function.object).or_insert_with(|| {
            let id = self.part.mappings.len() as u64 + 1;
            let file = self.part.string(&function.object);
            let build_id = function.build_id.map_or(0, |id| self.part.string(&id.to_string()));
            self.part.mappings.push(Mapping { id, file, build_id, has_functions: true });
            id
        })
    }

    fn line(&mut self, Position { frame, line, .. }: &'a Position) -> Line {
        // The format has its own way to say that a function was inlined.
        let name = frame
            .function
            .as_ref()
            .filter(|function| function.is_inlined)
            .map_or(&frame.name, |function| &function.name.text);
        let file = line.as_ref().map_or("", |line| &line.file);
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            let id = self.part.functions.len() as u64 + 1;
            let function = Function { id, name: self.part.string(name), file: self.part.string(file) };
            self.part.functions.push(function);
            id
        });
        Line { function, number: line.as_ref().map_or(0, |line| line.number.into()) }
    }

    fn location(&mut self, tree: &'a LineTree, index: u32, host: Option<u64>) -> u64 {
        if let Some(&known) = self.locations.get(&(index, host)) {
            return known;
        }
        let position = &tree.positions[index as usize];
        let mut lines = vec![self.line(position)];
        lines.extend(host.into_iter().flat_map(|host| self.part.locations[host as usize - 1].lines.clone()));
        let mapping = position.frame.function.as_ref().map_or(0, |function| self.mapping(function));
        let id = self.part.locations.len() as u64 + 1;
        self.part.locations.push(Location { id, mapping, lines });
        *self.locations.entry((index, host)).or_insert(id)
    }
}

/// The name and the unit of its values.
fn type_of(weight: &Weight) -> (&'static str, &'static str) {
    match weight {
        Weight::Instructions => ("instructions", "count"),
        Weight::Cpu(_) => ("cpu", "nanoseconds"),
        Weight::Elapsed(_) => ("elapsed", "nanoseconds"),
    }
}

/// `comments` go into the file as they are. It has all weights that `setup` allows, and `default` is shown first.
pub fn write(
    out: &mut impl Write,
    tree: &LineTree,
    setup: &Setup,
    default: Weight,
    comments: &[String],
) -> io::Result<()> {
    // Each write to the encoder costs as much as a few kilobytes do.
    let mut out = BufWriter::with_capacity(1 << 16, GzEncoder::new(out, Compression::fast()));
    let mut tables = Fragment::default();
    // The format wants the empty string first.
    tables.string("");
    let clock = setup.clock();
    let cpu = clock.filter(|_| setup.knows_time_off_cpu()).map(Weight::Cpu);
    let weights = Vec::from_iter([Some(Weight::Instructions), clock.map(Weight::Elapsed), cpu].into_iter().flatten());
    for (kind, unit) in [("calls", "count"), ("time", "nanoseconds")].into_iter().chain(weights.iter().map(type_of)) {
        let sample_type = ValueType { kind: tables.string(kind), unit: tables.string(unit) };
        if kind == type_of(&default).0 {
            tables.default_sample_type = sample_type.kind;
        }
        tables.sample_types.push(sample_type);
    }
    tables.comments = comments.iter().map(|comment| tables.string(comment)).collect();
    let mut tables = Tables { part: tables, ..Tables::default() };
    // For each node: its location, and the node of the real function's caller.
    let mut frames = Vec::<(u64, Option<u32>)>::with_capacity(tree.nodes.len());
    let (mut part, mut bytes) = (Fragment { samples: vec![Sample::default()], ..Fragment::default() }, Vec::new());
    for node in &tree.nodes {
        let host = node.parent.filter(|_| tree.positions[node.position as usize].is_inlined());
        let host = host.map(|host| frames[host as usize]);
        let location = tables.location(tree, node.position, host.map(|(location, _)| location));
        let frame = *frames.push_mut((location, host.map_or(node.parent, |(_, caller)| caller)));
        if node.counts != Counts::default() {
            let stack = std::iter::successors(Some(frame), |&(_, caller)| Some(frames[caller? as usize]));
            let Counts { calls, ticks, .. } = node.counts;
            let Sample { locations, values } = &mut part.samples[0];
            locations.clear();
            locations.extend(stack.map(|(location, _)| location));
            values.splice(.., [calls, clock.map_or(0, |clock| clock.span(ticks).0)]);
            values.extend(
                weights.iter().map(|weight| weight.of(&tree.positions[node.position as usize].frame, node.counts)),
            );
            bytes.clear();
            part.encode(&mut bytes)?;
            out.write_all(&bytes)?;
        }
    }
    out.write_all(&tables.part.encode_to_vec())?;
    out.into_inner()?.finish().map(drop)
}
