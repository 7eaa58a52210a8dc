//! pprof's profile.proto, compressed with gzip. The messages hold only the fields that we use.

use std::io::{self, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use crate::profile::{Profile, ShortNames, StackFrame};

/// A part of the `Profile` message. Protobuf merges messages that follow one another, so each sample is written as a
/// part of its own, and the samples are never all in memory.
#[derive(Message)]
struct Part {
    #[prost(message, repeated, tag = 1)]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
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

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(message, repeated, tag = 4)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function: u64,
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

impl Part {
    /// Adds `text` to the string table, and returns its index.
    fn string(&mut self, text: &str) -> u64 {
        self.strings.push(text.to_owned());
        self.strings.len() as u64 - 1
    }

    /// Adds a function and a location for `frame`, and returns the id of both.
    fn add_frame(&mut self, frame: &StackFrame) -> u64 {
        let id = self.functions.len() as u64 + 1;
        let name = self.string(&frame.name);
        let file = frame.function.as_ref().map_or(0, |function| self.string(&function.object));
        self.functions.push(Function { id, name, file });
        self.locations.push(Location { id, lines: vec![Line { function: id }] });
        id
    }
}

/// `comments` go into the file as they are.
pub fn write(out: &mut impl Write, profile: &mut Profile, comments: &[String]) -> io::Result<()> {
    let mut out = GzEncoder::new(out, Compression::fast());
    let clock = profile.setup.clock();
    let mut tables = Part::default();
    // The format wants the empty string first.
    tables.string("");
    for (kind, unit) in [("calls", "count"), ("time", "nanoseconds"), ("instructions", "count")] {
        let sample_type = ValueType { kind: tables.string(kind), unit: tables.string(unit) };
        // The last one stays the default.
        tables.default_sample_type = sample_type.kind;
        tables.sample_types.push(sample_type);
    }
    tables.comments = comments.iter().map(|comment| tables.string(comment)).collect();
    let mut ids = FxHashMap::<Arc<str>, u64>::default();
    profile.for_each_stack(&ShortNames::default(), |frames, counts| {
        let locations = frames
            .iter()
            .rev()
            .map(|frame| *ids.entry(Arc::clone(&frame.name)).or_insert_with(|| tables.add_frame(frame)))
            .collect();
        let values = vec![counts.calls, clock.map_or(0, |clock| clock.span(counts.ticks).0), counts.instructions];
        out.write_all(&Part { samples: vec![Sample { locations, values }], ..Part::default() }.encode_to_vec())
    })?;
    out.write_all(&tables.encode_to_vec())?;
    out.finish().map(drop)
}
