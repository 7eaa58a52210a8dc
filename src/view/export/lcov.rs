//! LCOV's tracefile, which `genhtml` and coverage services read.
//!
//! lcov 2 refuses a file in which a line has run while its function or all of its branches have not.

use std::io::{self, Write};

use crate::analysis::FileCoverage;

/// How a function is listed.
enum Extent {
    /// lcov 2 takes it to last until the next function, as lcov 1 does.
    Implied,
    /// It was never called, and ends at this line, before another function's lines that have run.
    Until(u32),
    /// It was never called, and starts on a line that has run as part of another function.
    Unlisted,
}

fn extent(file: &FileCoverage, first: u32) -> Extent {
    let next = file.functions.values().map(|&(line, _)| line).filter(|&line| line > first).min().unwrap_or(u32::MAX);
    // Functions on one line are taken for one.
    let is_called = file.functions.values().any(|&(line, calls)| line == first && calls != 0);
    match file.lines.range(first..next).find(|&(_, &count)| count != 0 && !is_called) {
        None => Extent::Implied,
        Some((&line, _)) if line > first => Extent::Until(line - 1),
        Some(_) => Extent::Unlisted,
    }
}

pub fn write(out: &mut impl Write, files: &[FileCoverage]) -> io::Result<()> {
    for file @ FileCoverage { path, functions, lines, branches } in files {
        writeln!(out, "TN:\nSF:{path}")?;
        let (mut listed, mut counts) = (0, String::new());
        for (name, &(line, calls)) in functions {
            match extent(file, line) {
                Extent::Implied => {
                    writeln!(out, "FN:{line},{name}")?;
                    counts += &format!("FNDA:{calls},{name}\n");
                }
                Extent::Until(last) => writeln!(out, "FN:{line},{last},{name}")?,
                Extent::Unlisted => continue,
            }
            listed += 1;
        }
        let called = functions.values().filter(|&&(_, calls)| calls != 0).count();
        writeln!(out, "{counts}FNF:{listed}\nFNH:{called}")?;

        let has_run = |line: &u32| lines.get(line).is_some_and(|&count| count != 0);
        let branches =
            branches.iter().filter(|(line, of_line)| !has_run(line) || of_line.iter().any(|ways| *ways != [0, 0]));
        for (line, of_line) in branches.clone() {
            for (index, ways) in of_line.iter().enumerate() {
                for (way, count) in ways.iter().enumerate() {
                    let count = if *ways == [0, 0] { "-".into() } else { count.to_string() };
                    writeln!(out, "BRDA:{line},0,{},{count}", 2 * index + way)?;
                }
            }
        }
        let ways = branches.flat_map(|(_, of_line)| of_line).flatten();
        writeln!(out, "BRF:{}\nBRH:{}", ways.clone().count(), ways.filter(|&&count| count != 0).count())?;

        for (line, count) in lines {
            writeln!(out, "DA:{line},{count}")?;
        }
        let reached = lines.values().filter(|&&count| count != 0).count();
        writeln!(out, "LF:{}\nLH:{reached}\nend_of_record", lines.len())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_has_run_in_a_function_or_with_branches_that_have_not() {
        let functions = [("outer", (1, 1)), ("nested", (3, 0)), ("in_line", (7, 0)), ("unused", (9, 0))];
        let file = FileCoverage {
            path: "a.cc".into(),
            functions: functions.map(|(name, place)| (name.into(), place)).into(),
            lines: [(1, 1), (3, 0), (4, 0), (5, 1), (7, 1), (9, 0)].into(),
            branches: [(5, vec![[0, 0]]), (9, vec![[0, 0]])].into(),
        };
        let mut text = Vec::new();
        write(&mut text, &[file]).unwrap();
        let listed = |line: &&str| line.starts_with("FN") || line.starts_with("BRDA");
        assert_eq!(
            Vec::from_iter(str::from_utf8(&text).unwrap().lines().filter(listed)).join(" "),
            "FN:3,4,nested FN:1,outer FN:9,unused FNDA:1,outer FNDA:0,unused FNF:3 FNH:1 BRDA:9,0,0,- BRDA:9,0,1,-"
        );
    }
}
