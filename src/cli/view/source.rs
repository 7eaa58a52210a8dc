//! The lines of source that a function's debug information names. No question can name a file itself.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::analysis::Annotation;
use crate::code::open_regular;
use crate::view::format::bytes;

const MAX_FILE_SIZE: u64 = 32 << 20;
/// Some file systems round the times of files to this.
const FILE_TIME_STEP: Duration = Duration::from_secs(2);
/// So many lines are shown before and after each that has code. Longer stretches without any are left out.
const CONTEXT: u32 = 6;

#[derive(Serialize)]
pub struct Source {
    pub path: Arc<str>,
    /// Why the text is missing, or may not be what was compiled.
    problem: Option<String>,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    number: u32,
    text: String,
    /// How many instructions have run for it, those of inlined functions included. `None` if it has no code.
    instructions: Option<u64>,
}

/// Also returns when it was written.
fn read(path: &Path) -> Result<(String, SystemTime)> {
    let file = open_regular(path)?;
    let (metadata, mut content) = (file.metadata()?, Vec::new());
    ensure!(metadata.len() <= MAX_FILE_SIZE, "is larger than {}", bytes(MAX_FILE_SIZE));
    file.take(metadata.len()).read_to_end(&mut content)?;
    Ok((String::from_utf8_lossy(&content).into_owned(), metadata.modified()?))
}

impl Source {
    /// `None` without debug information. The function's code was `built` at that time, or earlier.
    pub fn of(annotation: &Annotation, built: Option<SystemTime>) -> Option<Source> {
        let with_lines = annotation.instructions.iter().filter_map(|each| Some((each.own_line.as_ref()?, each.count)));
        let path = Arc::clone(&with_lines.clone().next()?.0.file);
        let mut counts = BTreeMap::<u32, u64>::new();
        for (line, count) in with_lines.filter(|(line, _)| line.file == path) {
            *counts.entry(line.number).or_default() += count;
        }
        let (text, problem) = match read(Path::new(&*path)) {
            Ok((text, written)) => {
                let is_newer = built.is_some_and(|built| written > built + FILE_TIME_STEP);
                (text, is_newer.then(|| "This file is newer than the build, so its lines may have moved.".into()))
            }
            Err(error) => (String::new(), Some(format!("This file {error}. Put it at that path to see its text."))),
        };
        let numbered = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let is_near_code =
            |number: u32| counts.range(number.saturating_sub(CONTEXT)..=number + CONTEXT).next().is_some();
        let mut texts = BTreeMap::from_iter(counts.keys().map(|&number| (number, "")));
        texts.extend(numbered.filter(|&(number, _)| is_near_code(number)));
        let line = |(number, text): (u32, &str)| Line {
            number,
            text: text.into(),
            instructions: counts.get(&number).copied(),
        };
        Some(Source { path, problem, lines: texts.into_iter().map(line).collect() })
    }
}
