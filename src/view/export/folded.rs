//! Folded stacks, which flame graph tools read: `comm;outer;inner WEIGHT`.

use std::io::{self, Write};

use crate::analysis::{Weight, for_each_stack};
use crate::profile::{Profile, ShortNames};

pub fn write(out: &mut impl Write, profile: &mut Profile, names: &ShortNames<'_>, weight: Weight) -> io::Result<()> {
    for_each_stack(profile, names, |frames, counts| {
        let Some(width @ 1..) = frames.last().map(|top| weight.of(top, counts)) else { return Ok(()) };
        for (index, frame) in frames.iter().enumerate() {
            out.write_all(if index == 0 { b"" } else { b";" })?;
            // The format has no escape for its separator, which Rust's array types hold.
            if frame.name.contains(';') {
                out.write_all(frame.name.replace(';', ":").as_bytes())?;
            } else {
                out.write_all(frame.name.as_bytes())?;
            }
        }
        writeln!(out, " {width}")
    })
}
