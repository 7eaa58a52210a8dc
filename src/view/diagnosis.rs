//! The outcome of `check`: the verdict, its one root cause, and then the rest.

use std::io::{self, Write};

use crate::host::{Diagnosis, Finding, Status};

/// `wanted` is what was asked about, such as `your own code`.
pub fn write(out: &mut impl Write, diagnosis: &Diagnosis, wanted: &str) -> io::Result<()> {
    match diagnosis.root_cause() {
        Some(cause) => writeln!(out, "Cannot trace {wanted}: {cause}")?,
        None => writeln!(out, "Intel PT works here: you can trace {wanted}.")?,
    }
    let others: Vec<&Finding> = diagnosis.findings.iter().filter(|finding| finding.status != Status::Fail).collect();
    if !others.is_empty() {
        writeln!(out)?;
    }
    for Finding { id, status, summary, evidence, fix } in others {
        let status = if *status == Status::Ok { "ok" } else { "warn" };
        writeln!(out, "{status:<4}  {id:<10}  {summary}\n{:18}{evidence}", "")?;
        if !fix.is_empty() {
            writeln!(out, "{:18}fix: {fix}", "")?;
        }
    }
    Ok(())
}
