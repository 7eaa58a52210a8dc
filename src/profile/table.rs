//! The table by function, for flow that the workers have summed up without its contexts.
//!
//! A run's sums know nothing of the stack beneath the run. Each function on that stack gets all of the run's time
//! as total time, in place of whatever the run found for it.

use rustc_hash::FxHashMap;

use crate::code::{Catalog, FunctionId};
use crate::flow::Sum;
use crate::stacks::{Counts, Label, Node, Tree};
use crate::units::{Pid, Ticks};

/// A function, and the hypervisor in whose guest it ran.
pub type Key = (FunctionId, Option<Pid>);

#[derive(Debug)]
struct Row {
    key: Key,
    is_hidden: bool,
    own: Counts,
    total: Ticks,
    /// How many frames of the stack it has.
    open: u32,
    /// What `elapsed` was when it got the first of them.
    entered: Ticks,
}

/// A node of the stack, and what holds from there up.
#[derive(Clone, Copy, Debug)]
struct Level {
    node: Node,
    vm: Option<Pid>,
    /// The row of the innermost function. A hidden one has that of its nearest shown caller.
    row: Option<usize>,
    /// Whether that is the row of the node's own function.
    is_own: bool,
}

/// The same flow's two kinds of time.
#[derive(Debug, Default)]
pub struct Tables {
    pub traced: Table,
    /// Its ticks are those in which nothing of the thread was traced. It has no other counts.
    pub untraced: Table,
}

impl Tables {
    /// `function` has turned out to lie beneath all the flow so far.
    pub fn add_caller(&mut self, function: FunctionId, catalog: &mut Catalog) {
        self.traced.add_caller(function, catalog);
        if self.untraced.elapsed != Ticks(0) {
            self.untraced.add_caller(function, catalog);
        }
    }

    /// Adds flow that is apart from its own.
    pub fn absorb(&mut self, other: Tables, catalog: &mut Catalog) {
        self.traced.absorb(other.traced, catalog);
        self.untraced.absorb(other.untraced, catalog);
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.traced.functions().chain(self.untraced.functions())
    }
}

#[derive(Debug, Default)]
pub struct Table {
    rows: Vec<Row>,
    indices: FxHashMap<Key, usize>,
    /// By the low bits of a function's id, the row that had them last. That spares most hashing.
    guesses: Vec<u32>,
    /// The stack beneath the latest sums, by depth. The next differs little as a rule, so it is changed in place.
    stack: Vec<Level>,
    /// The nodes that `move_to` has yet to push. It is a field only to keep its allocation.
    to_push: Vec<Node>,
    /// The time of all sums so far.
    elapsed: Ticks,
}

impl Table {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn ticks(&self) -> Ticks {
        self.elapsed
    }

    fn add_caller(&mut self, function: FunctionId, catalog: &mut Catalog) {
        self.pop_to(0);
        let index = self.index_of((function, None), catalog);
        if !self.rows[index].is_hidden {
            self.rows[index].total = self.elapsed;
        }
    }

    /// The hidden functions that had no shown caller have turned out to have `caller`.
    pub fn move_hidden_to(&mut self, caller: FunctionId, catalog: &mut Catalog) {
        let mut hidden = Counts::default();
        for row in self.rows.iter_mut().filter(|row| row.is_hidden && row.key.1.is_none()) {
            hidden.add(Counts { calls: 0, ..std::mem::take(&mut row.own) });
        }
        let index = self.index_of((caller, None), catalog);
        self.rows[index].own.add(hidden);
    }

    fn absorb(&mut self, mut other: Table, catalog: &mut Catalog) {
        self.pop_to(0);
        self.elapsed.0 = self.elapsed.0.wrapping_add(other.elapsed.0);
        for (key, own, total) in other.by_function() {
            let index = self.index_of(key, catalog);
            self.rows[index].own.add(own);
            self.rows[index].total += total;
        }
    }

    /// Adds the `sums` of flow that began in `node`. The first of them is that of the node's own function.
    pub fn add(&mut self, node: Node, sums: &[Sum], tree: &Tree, catalog: &mut Catalog) {
        self.move_to(node, tree, catalog);
        let Some(&Level { vm, row: first_row, is_own, .. }) = self.stack.last() else { return };
        for (position, &Sum { function, calls, instructions, ticks, cycles, total }) in sums.iter().enumerate() {
            let index = first_row.filter(|_| position == 0).unwrap_or_else(|| self.index_of((function, vm), catalog));
            let row = &mut self.rows[index];
            // A hidden function counts for its caller, but is no call of that.
            let calls = if position != 0 || is_own { calls.into() } else { 0 };
            row.own.add(Counts { instructions, calls, ticks, cycles, untraced: Ticks(0) });
            if row.open == 0 {
                row.total += total;
            }
            self.elapsed.0 = self.elapsed.0.wrapping_add(ticks.0);
        }
    }

    /// For each function: its own counts, and the time for which it was on a stack.
    pub fn by_function(&mut self) -> impl Iterator<Item = (Key, Counts, Ticks)> {
        self.pop_to(0);
        self.rows.iter().map(|row| (row.key, row.own, row.total))
    }

    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        self.rows.iter().map(|row| row.key.0)
    }

    #[inline]
    fn index_of(&mut self, key: Key, catalog: &mut Catalog) -> usize {
        let guess = self.guesses.get(self.guess_of(key)).map(|&guess| guess as usize);
        guess.filter(|&guess| self.rows[guess].key == key).unwrap_or_else(|| self.look_up(key, catalog))
    }

    #[inline]
    fn guess_of(&self, key: Key) -> usize {
        key.0.index() as usize & self.guesses.len().wrapping_sub(1)
    }

    #[inline(never)]
    fn look_up(&mut self, key: Key, catalog: &mut Catalog) -> usize {
        let index = self.indices.get(&key).copied().unwrap_or_else(|| self.add_row(key, catalog));
        // Each stretch has a table, and there can be thousands, so the guesses grow only with the rows.
        self.guesses.resize((8 * self.rows.len()).next_power_of_two(), 0);
        let guess = self.guess_of(key);
        self.guesses[guess] = index as u32;
        index
    }

    /// A further tier of a function gets the row of the first.
    fn add_row(&mut self, own: Key, catalog: &mut Catalog) -> usize {
        let key = (catalog.first_tier(own.0), own.1);
        let index = *self.indices.entry(key).or_insert_with(|| {
            let is_hidden = catalog.function(key.0).is_hidden;
            self.rows.push(Row { key, is_hidden, own: Counts::default(), total: Ticks(0), open: 0, entered: Ticks(0) });
            self.rows.len() - 1
        });
        *self.indices.entry(own).or_insert(index)
    }

    fn move_to(&mut self, node: Node, tree: &Tree, catalog: &mut Catalog) {
        let mut shared = node;
        while shared != Node::TOP && self.stack.get(tree.depth(shared) - 1).is_none_or(|level| level.node != shared) {
            self.to_push.push(shared);
            shared = tree.caller(shared);
        }
        self.pop_to(tree.depth(shared));
        while let Some(node) = self.to_push.pop() {
            self.push(node, tree, catalog);
        }
    }

    fn push(&mut self, node: Node, tree: &Tree, catalog: &mut Catalog) {
        let mut level = self
            .stack
            .last()
            .map_or(Level { node, vm: None, row: None, is_own: false }, |&level| Level { node, ..level });
        match tree.label(node) {
            Label::Function(id) => {
                let index = self.index_of((id, level.vm), catalog);
                level.row = level.row.filter(|_| self.rows[index].is_hidden).or(Some(index));
                level.is_own = level.row == Some(index);
            }
            Label::Vm(hypervisor) => level = Level { node, vm: Some(hypervisor), row: None, is_own: false },
            _ => {}
        }
        if let Some(row) = level.row.map(|index| &mut self.rows[index]) {
            if row.open == 0 {
                row.entered = self.elapsed;
            }
            row.open += 1;
        }
        self.stack.push(level);
    }

    fn pop_to(&mut self, depth: usize) {
        for index in self.stack.drain(depth..).filter_map(|level| level.row) {
            let row = &mut self.rows[index];
            row.open -= 1;
            if row.open == 0 {
                row.total += Ticks(self.elapsed.0.wrapping_sub(row.entered.0));
            }
        }
    }
}
