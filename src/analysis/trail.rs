//! A stack, as an explanation gives it: whole in JSON, and cut down to what says where it is in text.

use serde::Serialize;

use super::stack_views::StackFrame;
use crate::code::{Catalog, Function, Language, Role};
use crate::stacks::{Node, Tree};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Trail {
    /// The outermost first, without plumbing.
    pub frames: Vec<String>,
    /// The last few of the program's own frames, and the call by which they leave it.
    #[serde(skip)]
    pub brief: Vec<String>,
}

/// Functions of one kind belong together: an object's, or those of Go's runtime.
fn kind(function: &Function) -> (&str, bool) {
    let is_runtime =
        ["runtime.", "sync.", "internal/", "time."].iter().any(|package| function.name.text.starts_with(package));
    (&function.object, (function.name.language == Language::Go || function.is_inlined) && is_runtime)
}

impl Trail {
    pub fn of(node: Node, tree: &Tree, catalog: &mut Catalog) -> Trail {
        const MAX_BRIEF: usize = 4;
        let mut frames =
            Vec::from_iter(tree.stack(node).filter_map(|node| StackFrame::of(tree.edge(node), tree, catalog)));
        frames.retain(|frame| frame.function.is_some() && !frame.is_plumbing());
        frames.reverse();
        let all = Vec::from_iter(frames.iter().filter_map(|frame| frame.function.as_deref()));
        // A kernel thread has nothing else.
        let in_user = all.iter().position(|function| function.space.is_kernel()).filter(|&length| length != 0);
        let mut own = &all[..in_user.unwrap_or(all.len())];
        if let Some(start) = own.iter().rposition(|function| function.role == Role::Startup) {
            own = &own[start + usize::from(*own[start].name.text != *"main" && start + 1 < own.len())..];
        }
        let last = own.last().map(|&function| kind(function));
        let entry = own.iter().rposition(|&function| Some(kind(function)) != last).map(|caller| caller + 1);
        let is_library = last.is_some_and(|(object, is_runtime)| is_runtime || object.contains(".so"));
        let mut brief = own[..entry.filter(|_| is_library).map_or(own.len(), |entry| entry + 1)].to_vec();
        if brief.iter().any(|function| function.is_script()) {
            let innermost = brief.pop();
            brief.retain(|function| function.is_script());
            brief.extend(innermost);
        }
        let brief =
            brief[brief.len().saturating_sub(MAX_BRIEF)..].iter().map(|function| function.name.shortest()).collect();
        Trail { frames: frames.iter().map(|frame| frame.name.to_string()).collect(), brief }
    }
}
