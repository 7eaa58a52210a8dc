//! Finds the node in the tree for each context of a run, and takes the thread's stack through them.

use super::edge::Edge;
use super::stack::{Scene, Stack};
use super::tally::{Move, Run, RunContext, Runs};
use super::tree::{Node, Tree};
use crate::flow::Pause;

/// For each context of the run that is being added: its node in the tree, and the hash of its path from the root.
#[derive(Debug, Default)]
pub struct Nodes {
    nodes: Vec<(Node, u32)>,
    /// The contexts that are open at the end of the run, the innermost first. It is a field only to keep its
    /// allocation.
    open: Vec<u32>,
}

impl Nodes {
    pub fn of(&self, context: u32, run: &Run) -> Node {
        self.nodes[context as usize - run.contexts.start].0
    }

    /// Finds the node of each context of `run`, which has begun in `start`.
    pub fn find(&mut self, runs: &Runs, run: &Run, start: Node, tree: &mut Tree) {
        let nodes = &mut self.nodes;
        let contexts = &runs.contexts[run.contexts.clone()];
        let parent = |context: &RunContext| context.parent as usize - run.contexts.start;
        // Guess every node first, and check the guesses afterwards.
        nodes.clear();
        nodes.push((start, tree.path(start)));
        for context in &contexts[1..] {
            let path = context.edge.hash(nodes[parent(context)].1);
            nodes.push((tree.first_on(path), path));
        }
        for (index, context) in contexts.iter().enumerate().skip(1) {
            nodes[index].0 = tree.child_or(nodes[index].0, nodes[parent(context)].0, context.edge);
        }
    }

    /// Takes `stack` through each move of `run` that has a time.
    pub fn replay(&self, runs: &Runs, run: &Run, stack: &mut Stack, scene: &mut Scene<'_>) {
        for call in &runs.timed_calls[run.timed_calls.clone()] {
            scene.timer.report_inner(call);
        }
        let mut short_calls = runs.short_calls[run.short_calls.clone()].iter().peekable();
        for moment in &runs.moments[run.moments.clone()] {
            while let Some(&(time, calls)) = short_calls.next_if(|&&(time, _)| Some(time) <= moment.time) {
                scene.timer.report_short_calls(time, calls);
            }
            let RunContext { edge, parent, .. } = runs.contexts[moment.context as usize];
            let node = self.of(moment.context, run);
            let in_function = |site| Some((runs.contexts[parent as usize].edge.function()?, site));
            scene.timer.run_until(moment.time, moment.instructions, edge.as_site().and_then(in_function));
            match moment.how {
                Move::Enter | Move::Jump => stack.descend(edge, node, moment.how == Move::Enter, scene),
                Move::Tail(how) => {
                    let function = edge.function().expect("a tail call leads to a function");
                    stack.descend(Edge::of(function, Some(how)), node, how.is_call(), scene);
                }
                Move::Back => stack.pop(scene),
                Move::Pass | Move::CodeSite => {}
                Move::Pause(why) => {
                    scene.timer.pause(why);
                    if why == Pause::Return {
                        stack.return_out_of_trace(scene);
                    }
                }
            }
        }
    }

    /// Takes `stack` straight to where `run` has ended.
    pub fn skip_to_end(&mut self, runs: &Runs, run: &Run, stack: &mut Stack, scene: &mut Scene<'_>) {
        let mut context = run.last;
        while context as usize != run.contexts.start {
            self.open.extend(runs.contexts[context as usize].edge.as_site().is_none().then_some(context));
            context = runs.contexts[context as usize].parent;
        }
        while let Some(context) = self.open.pop() {
            stack.descend(runs.contexts[context as usize].edge, self.of(context, run), false, scene);
        }
    }
}
