//! A function's instructions and source, with the counts of one call.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;

use super::call::CallId;
use super::source::Source;
use super::viewer::{Viewer, lock};
use crate::analysis::{AnnotatedInstruction, annotation_of};
use crate::pipeline::Work;
use crate::view::annotation::marks;

#[derive(Serialize)]
pub struct Code {
    /// The function's own instructions during the call, those of its recursive calls included.
    total: u64,
    /// If not, the counts are of the part of the call that its bar stands for.
    is_whole: bool,
    instructions: Vec<Instruction>,
    source: Option<Source>,
}

#[derive(Serialize)]
struct Instruction {
    address: String,
    text: String,
    count: u64,
    taken: Option<u64>,
    /// Its line in `source`.
    line: Option<u32>,
    /// Where it comes from, if it was inlined.
    origin: Option<String>,
}

impl Instruction {
    fn new(annotated: AnnotatedInstruction, source: Option<&Source>) -> Instruction {
        let AnnotatedInstruction { address, text, count, taken, patchable, patched, target, inlined, .. } = annotated;
        let target = target.map_or(String::new(), |target| format!(" <{target}>"));
        let place = annotated.source.as_deref().and_then(|line| line.rsplit('/').next());
        let line = annotated.own_line.filter(|line| source.is_some_and(|source| source.path == line.file));
        Instruction {
            address,
            text: format!("{text}{target}{}", marks(patchable, patched)),
            count,
            taken,
            line: line.map(|line| line.number),
            origin: inlined.last().map(|function| format!("{function}, {}", place.unwrap_or("?"))),
        }
    }
}

impl Viewer {
    pub fn code(&self, id: CallId, work: &Arc<Work>) -> Result<Code> {
        let ((task, slice, _), index) = (self.slice(id, work)?, self.index());
        let count = || {
            (index.count_instructions((task, slice.first_instruction..slice.end_instruction), slice.function, work))
                .context("the trace cannot be read again; leave the recording alone while it is open")
        };
        let executions = self.at_length(work, slice.start..slice.end, count)?;
        let patched = self.overview().patched.clone();
        let mut sources = lock(&self.sources);
        let catalog = sources.get_or_insert_with(|| index.starts.catalog());
        let annotation = annotation_of(slice.function, &executions, &patched, catalog);
        let source = Source::of(&annotation, catalog.build_time(slice.function));
        let instructions = annotation.instructions.into_iter().map(|each| Instruction::new(each, source.as_ref()));
        Ok(Code { total: annotation.total, is_whole: slice.is_whole(), instructions: instructions.collect(), source })
    }
}
