//! Finds the context of each visit of a run, and takes the thread's stack through them.

use super::stack::{Scene, Stack};
use super::tally::{Move, Run, Runs, Visit};
use super::tree::{Edge, Node, Tree};
use crate::flow::Pause;

/// For each visit of the run that is being added: its node in the tree, and the hash of its path from the root.
#[derive(Debug, Default)]
pub struct Nodes {
    nodes: Vec<(Node, u32)>,
    /// The visits that are open at the end of the run, the innermost first. It is a field only to keep its allocation.
    open: Vec<u32>,
}

impl Nodes {
    pub fn of(&self, visit: u32, run: &Run) -> Node {
        self.nodes[visit as usize - run.visits.start].0
    }

    /// Finds the node of each visit of `run`, which has begun in `start`.
    pub fn find(&mut self, runs: &Runs, run: &Run, start: Node, tree: &mut Tree) {
        let nodes = &mut self.nodes;
        let visits = &runs.visits[run.visits.clone()];
        let parent = |visit: &Visit| visit.parent as usize - run.visits.start;
        // Guess every node first, and check the guesses afterwards.
        nodes.clear();
        nodes.push((start, tree.path(start)));
        for visit in &visits[1..] {
            let path = visit.edge.hash(nodes[parent(visit)].1);
            nodes.push((tree.first_on(path), path));
        }
        for (index, visit) in visits.iter().enumerate().skip(1) {
            nodes[index].0 = tree.child_or(nodes[index].0, nodes[parent(visit)].0, visit.edge);
        }
    }

    /// Takes `stack` through each move of `run` that has a time.
    pub fn replay(&self, runs: &Runs, run: &Run, stack: &mut Stack, scene: &mut Scene<'_>) {
        for call in &runs.timed_calls[run.timed_calls.clone()] {
            scene.timer.report_inner(call);
        }
        for moment in &runs.moments[run.moments.clone()] {
            let Visit { edge, parent, .. } = runs.visits[moment.visit as usize];
            let node = self.of(moment.visit, run);
            let in_function = |spot| Some((runs.visits[parent as usize].edge.function()?, spot));
            scene.timer.run_until(moment.time, moment.instructions, edge.as_spot().and_then(in_function));
            match moment.how {
                Move::Enter | Move::Jump => stack.descend(edge, node, moment.how == Move::Enter, scene),
                Move::Tail(how) => {
                    let function = edge.function().expect("a tail call leads to a function");
                    stack.descend(Edge::of(function, Some(how)), node, how.is_call(), scene);
                }
                Move::Back => stack.pop(scene),
                Move::Pass | Move::Spot => {}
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
        let mut visit = run.last;
        while visit as usize != run.visits.start {
            self.open.extend(runs.visits[visit as usize].edge.as_spot().is_none().then_some(visit));
            visit = runs.visits[visit as usize].parent;
        }
        while let Some(visit) = self.open.pop() {
            stack.descend(runs.visits[visit as usize].edge, self.of(visit, run), false, scene);
        }
    }
}
