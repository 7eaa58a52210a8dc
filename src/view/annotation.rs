//! A function's instructions with their counts.

use super::format::{columns, count, percent};
use crate::profile::{AnnotatedInstruction, Annotation};
use crate::stream::Patchable;

/// What to write after an instruction that the kernel can rewrite, or did.
pub fn marks(patchable: Option<Patchable>, patched: bool) -> String {
    let kind = patchable.map_or(String::new(), |why| format!("  [{}]", why.name()));
    kind + if patched { "  [patched]" } else { "" }
}

/// The heading and a line for each of `instructions`. A source line is named where it changes.
pub fn lines<'a>(annotation: &Annotation, instructions: impl Iterator<Item = &'a AnnotatedInstruction>) -> Vec<String> {
    let mut rows = vec![["share", "count", "taken", "address", "instruction"].map(str::to_owned).to_vec()];
    let mut last_source = None;
    for AnnotatedInstruction { address, text, count: executed, taken, patchable, patched, source } in instructions {
        let has_changed = std::mem::replace(&mut last_source, source.as_ref()) != source.as_ref();
        let source = source
            .as_ref()
            .filter(|_| has_changed)
            .map_or(String::new(), |source| format!("  # {}", source.rsplit('/').next().unwrap_or(source)));
        let ran = |cell: String| if *executed == 0 { String::new() } else { cell };
        let taken = ran(taken.map_or(String::new(), |taken| percent(taken, *executed)));
        let text = format!("{text:<32}{}{source}", marks(*patchable, *patched)).trim_end().to_owned();
        rows.push(vec![ran(percent(*executed, annotation.total)), count(*executed), taken, address.clone(), text]);
    }
    columns(&rows, &[6, 12, 6])
}
