//! A function's instructions with their counts.

use super::format::{columns, count, percent};
use crate::analysis::{AnnotatedInstruction, Annotation};
use crate::stream::Patchable;

/// What to write after an instruction that the kernel can rewrite, or did.
pub fn marks(patchable: Option<Patchable>, patched: bool) -> String {
    let kind = patchable.map_or(String::new(), |why| format!("  [{}]", why.name()));
    kind + if patched { "  [patched]" } else { "" }
}

/// The heading and a line for each of `instructions`. A source line is named where it changes, with the function
/// that it was inlined from.
pub fn lines<'a>(annotation: &Annotation, instructions: impl Iterator<Item = &'a AnnotatedInstruction>) -> Vec<String> {
    let mut rows = vec![["share", "count", "taken", "address", "instruction"].map(str::to_owned).to_vec()];
    let mut last_source = None;
    for instruction in instructions {
        let AnnotatedInstruction {
            address,
            text,
            count: executed,
            taken,
            patchable,
            patched,
            source,
            inlined,
            target,
            ..
        } = instruction;
        let from = inlined.last().map_or(String::new(), |function| format!(" in {function}"));
        let comment = match source {
            Some(new) if last_source != Some((new, inlined)) => {
                format!("  # {}{from}", new.rsplit('/').next().unwrap_or(new))
            }
            _ => String::new(),
        };
        last_source = source.as_ref().map(|source| (source, inlined));
        let text = target.as_ref().map_or(text.clone(), |target| format!("{text} <{target}>"));
        let if_ran = |cell: String| if *executed == 0 { String::new() } else { cell };
        let taken = if_ran(taken.map_or(String::new(), |taken| percent(taken, *executed)));
        let text = format!("{text:<32}{}{comment}", marks(*patchable, *patched)).trim_end().to_owned();
        rows.push(vec![if_ran(percent(*executed, annotation.total)), count(*executed), taken, address.clone(), text]);
    }
    columns(&rows, &[6, 12, 6])
}
