//! Folded stacks, which flame graph tools read: `comm;outer;inner INSTRUCTIONS`.

use std::io::{self, Write};

use crate::analysis::for_each_stack;
use crate::profile::{Profile, ShortNames};

pub fn write(out: &mut impl Write, profile: &mut Profile, names: &ShortNames<'_>) -> io::Result<()> {
    for_each_stack(profile, names, |frames, counts| {
        for (index, frame) in frames.iter().enumerate() {
            out.write_all(if index == 0 { b"" } else { b";" })?;
            // The format has no escape for its separator, which Rust's array types hold.
            if frame.name.contains(';') {
                out.write_all(frame.name.replace(';', ":").as_bytes())?;
            } else {
                out.write_all(frame.name.as_bytes())?;
            }
        }
        writeln!(out, " {}", counts.instructions)
    })
}
