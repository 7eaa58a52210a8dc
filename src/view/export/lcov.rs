//! LCOV's tracefile, which `genhtml` and coverage services read.

use std::io::{self, Write};

use crate::analysis::FileCoverage;

pub fn write(out: &mut impl Write, files: &[FileCoverage]) -> io::Result<()> {
    for FileCoverage { path, functions, lines, branches } in files {
        writeln!(out, "TN:\nSF:{path}")?;
        for (name, (line, _)) in functions {
            writeln!(out, "FN:{line},{name}")?;
        }
        for (name, (_, calls)) in functions {
            writeln!(out, "FNDA:{calls},{name}")?;
        }
        let called = functions.values().filter(|&&(_, calls)| calls != 0).count();
        writeln!(out, "FNF:{}\nFNH:{called}", functions.len())?;

        for (line, of_line) in branches {
            for (index, ways) in of_line.iter().enumerate() {
                for (way, count) in ways.iter().enumerate() {
                    let count = if *ways == [0, 0] { "-".into() } else { count.to_string() };
                    writeln!(out, "BRDA:{line},0,{},{count}", 2 * index + way)?;
                }
            }
        }
        let ways = branches.values().flatten().flatten();
        writeln!(out, "BRF:{}\nBRH:{}", ways.clone().count(), ways.filter(|&&count| count != 0).count())?;

        for (line, count) in lines {
            writeln!(out, "DA:{line},{count}")?;
        }
        let reached = lines.values().filter(|&&count| count != 0).count();
        writeln!(out, "LF:{}\nLH:{reached}\nend_of_record", lines.len())?;
    }
    Ok(())
}
