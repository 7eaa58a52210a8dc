//! The fast path: takes several branches at once, by looking up what the walker would do.
//!
//! Each block that a path starts from has a table, indexed directly by the next few branch results.
//! An entry is a *step*: the path that those results select, up to the first call, return, indirect
//! branch or change of function. Steps are worked out on first use, and tables that keep running
//! out of results are replaced by wider ones.

use super::blocks::{BlockId, Blocks, Exit};
use super::sink::Sink;
use super::walk::{MAX_OPEN_CALLS, State, Walk};
use crate::code::FunctionId;
use crate::pt::scan::{Cursor, Position};
use crate::x86::Class;

/// Past this many steps, a decoder starts afresh.
const MAX_STEPS: usize = 1 << 22;
/// Twice that, so that the piece in hand can finish. The walker takes over beyond it.
const HARD_LIMIT: usize = 2 * MAX_STEPS;
const MAX_WIDTH: u32 = 10;

/// A table's first index, above the shift that turns 32 results into an index within it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Table(u32);

impl Table {
    /// No table has this value, since no shift is zero.
    const NONE: Table = Table(0);

    fn new(first: usize, width: u32) -> Table {
        Table((first as u32) << 6 | (32 - width))
    }

    #[inline]
    fn first(self) -> usize {
        self.0 as usize >> 6
    }

    fn width(self) -> u32 {
        32 - (self.0 & 63)
    }

    /// `window` holds the next results, the oldest highest.
    #[inline]
    fn index(self, window: u64) -> usize {
        self.first() + (window >> 32).wrapping_shr(self.0) as usize
    }
}

/// How a step ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Unfilled,
    /// Only the walker can take it.
    Rare,
    /// The table has been replaced by `next`.
    Moved,
    /// In the same function. `extra` counts down to the widening of the table.
    Stay,
    /// In `function`, by a jump or by falling through. `extra` is 1 if that enters it.
    Tail,
    /// With a call of `function`, which returns to the block `extra`.
    Call,
    /// With a call that returns to the block `extra`.
    IndirectCall,
    /// With a jump from within `function`.
    IndirectJump,
    Return,
}

#[derive(Clone, Copy, Debug, Default)]
struct Step {
    next: Table,
    function: FunctionId,
    extra: u32,
    kind: Kind,
    instructions: u8,
    results: u8,
}

/// What the hot loop needs of a block that it reaches by way of an address.
#[derive(Clone, Copy, Debug, Default)]
struct Head {
    table: Table,
    function: FunctionId,
}

#[derive(Debug, Default)]
pub struct Steps {
    steps: Vec<Step>,
    /// The block of each table, at the table's first index.
    owners: Vec<BlockId>,
    /// By block.
    heads: Vec<Head>,
}

impl Steps {
    pub fn is_full(&self) -> bool {
        self.steps.len() > MAX_STEPS
    }

    /// Advances `walk` for as long as nothing rare happens.
    pub fn run(&mut self, walk: &mut Walk, blocks: &mut Blocks, sink: &mut impl Sink) {
        let State::At(start) = walk.state else { return };
        let Walk { evidence, returns, piece, slice, mode, .. } = walk;
        let (evidence, space, mode) = (&*evidence, &*piece.timeline[*slice].space, *mode);
        let (mut cursor, mut instructions) = (walk.cursor, 0);
        let Some(mut entry) = evidence.entry(cursor) else { return };
        let mut window = evidence.window(cursor.bit);
        let (mut table, mut previous) = (self.head(start, blocks).table, 0);

        while self.steps.len() < HARD_LIMIT {
            // Loading from the position before the step keeps the load off the critical path.
            let ahead = evidence.window(cursor.bit);
            let index = table.index(window);
            let step = self.steps[index];
            let mut after = Cursor { bit: cursor.bit + u32::from(step.results), ..cursor };
            if after.bit >= entry.horizon {
                break;
            }
            let retired = instructions + u64::from(step.instructions);
            let mut target = || blocks.locate(Position { address: entry.target()?, mode }, space).ok();
            let take_target = |after: &mut Cursor| {
                after.entry += 1;
                evidence.entry(*after).expect("evidence ends with an event")
            };
            (table, instructions) = match step.kind {
                Kind::Stay => {
                    self.steps[index].extra -= 1;
                    if step.extra == 1 {
                        self.widen(table, index, blocks);
                    }
                    (step.next, retired)
                }
                Kind::Tail => {
                    sink.retire(retired, evidence.time(after));
                    sink.tail(step.function, step.extra != 0);
                    (step.next, 0)
                }
                Kind::Call | Kind::IndirectCall if returns.len() + 1 >= MAX_OPEN_CALLS => break,
                Kind::Call => {
                    returns.push(BlockId(step.extra));
                    sink.retire(retired, evidence.time(after));
                    sink.call(step.function);
                    (step.next, 0)
                }
                Kind::IndirectCall => {
                    let Some(callee) = target() else { break };
                    let head = self.head(callee, blocks);
                    entry = take_target(&mut after);
                    returns.push(BlockId(step.extra));
                    sink.retire(retired, evidence.time(after));
                    sink.call(head.function);
                    (head.table, 0)
                }
                Kind::IndirectJump => {
                    let Some(to) = target() else { break };
                    let head = self.head(to, blocks);
                    if head.function == step.function {
                        entry = take_target(&mut after);
                        (head.table, retired)
                    } else if blocks[to].is_entry {
                        entry = take_target(&mut after);
                        sink.retire(retired, evidence.time(after));
                        sink.tail(head.function, true);
                        (head.table, 0)
                    } else {
                        break;
                    }
                }
                Kind::Return => {
                    let Some(&back) = returns.last() else { break };
                    let is_compressed = after.bit < entry.bit;
                    let fits = if is_compressed { (ahead << step.results) >> 63 != 0 } else { target() == Some(back) };
                    if !fits {
                        break;
                    }
                    let head = self.head(back, blocks);
                    match is_compressed {
                        true => after.bit += 1,
                        false => entry = take_target(&mut after),
                    }
                    returns.pop();
                    sink.retire(retired, evidence.time(after));
                    sink.back(head.function);
                    (head.table, 0)
                }
                Kind::Unfilled => {
                    self.fill(table, index, blocks);
                    continue;
                }
                Kind::Moved => {
                    // Heads are always current, so only a step's `next` can have led here.
                    if self.steps[previous].next == table {
                        self.steps[previous].next = step.next;
                    }
                    table = step.next;
                    continue;
                }
                Kind::Rare => break,
            };
            (window, cursor, previous) = (ahead << (after.bit - cursor.bit), after, index);
        }
        sink.retire(instructions, evidence.time(cursor));
        (walk.cursor, walk.state) = (cursor, State::At(self.owners[table.first()]));
    }

    #[inline]
    fn head(&mut self, id: BlockId, blocks: &Blocks) -> Head {
        match self.heads.get(id.0 as usize) {
            Some(&head) if head.table != Table::NONE => head,
            _ => self.first_table(id, blocks),
        }
    }

    #[cold]
    fn first_table(&mut self, id: BlockId, blocks: &Blocks) -> Head {
        let goes_on =
            matches!(blocks[id].exit, Exit::By(Class::Conditional | Class::Plain | Class::Jump | Class::CallNext));
        self.new_table(id, if goes_on { 2 } else { 0 }, blocks)
    }

    fn new_table(&mut self, id: BlockId, width: u32, blocks: &Blocks) -> Head {
        // Four steps share a cache line.
        let first = self.steps.len().next_multiple_of(1 << width.min(2));
        self.steps.resize(first + (1 << width), Step::default());
        self.owners.resize(self.steps.len(), id);
        if self.heads.len() <= id.0 as usize {
            self.heads.resize(id.0 as usize + 1, Head::default());
        }
        self.heads[id.0 as usize] = Head { table: Table::new(first, width), function: blocks[id].place.function };
        self.heads[id.0 as usize]
    }

    /// The step at `index` has been taken so often that its table is worth widening.
    #[cold]
    fn widen(&mut self, table: Table, index: usize, blocks: &Blocks) {
        self.steps[index].extra = u32::MAX;
        if u32::from(self.steps[index].results) == table.width() && table.width() < MAX_WIDTH {
            let next = self.new_table(self.owners[table.first()], table.width() + 2, blocks).table;
            self.steps[table.first()..][..1 << table.width()].fill(Step { kind: Kind::Moved, next, ..Step::default() });
        }
    }

    #[cold]
    fn fill(&mut self, table: Table, index: usize, blocks: &mut Blocks) {
        let results = index - table.first();
        let step = self.work_out(self.owners[table.first()], results, table.width(), blocks);
        // Neighbours that differ only in results that the step does not use are the same step.
        let spare = (table.width() - u32::from(step.results)).min(2);
        self.steps[table.first() + (results >> spare << spare)..][..1 << spare].fill(step);
    }

    /// Follows the `width` branch `results` from block `id`.
    fn work_out(&mut self, mut id: BlockId, results: usize, width: u32, blocks: &mut Blocks) -> Step {
        let mut step = Step { function: blocks[id].place.function, ..Step::default() };
        loop {
            let block = blocks[id];
            let (Exit::By(class), false) = (block.exit, block.is_endless) else { break };
            let Some(instructions) = step.instructions.checked_add(block.instructions) else { break };
            let mut longer = Step { instructions, ..step };
            let taken = match (class, block.fixed_way()) {
                (_, Some(taken)) => taken,
                (Class::Conditional, _) if u32::from(step.results) == width => break,
                (Class::Conditional, _) => {
                    longer.results += 1;
                    results >> (width - u32::from(longer.results)) & 1 != 0
                }
                (Class::Return, _) => return Step { kind: Kind::Return, ..longer },
                (Class::IndirectCall, _) => false,
                (..) => return Step { kind: Kind::IndirectJump, ..longer },
            };
            let next = blocks.successor(id, taken);
            let back = if class == Class::Call { blocks.successor(id, false) } else { next };
            if blocks[next].exit == Exit::Outside || blocks[back].exit == Exit::Outside {
                break;
            }
            let function = blocks[next].place.function;
            let (kind, extra) = match class {
                Class::IndirectCall => return Step { kind: Kind::IndirectCall, extra: back.0, ..longer },
                Class::Call => (Kind::Call, back.0),
                _ if function != step.function => (Kind::Tail, blocks[next].is_entry.into()),
                _ => {
                    (step, id) = (longer, next);
                    continue;
                }
            };
            return Step { kind, extra, function, next: self.head(next, blocks).table, ..longer };
        }
        match step.instructions {
            0 => Step { kind: Kind::Rare, ..step },
            _ => Step { kind: Kind::Stay, extra: 32 << width, next: self.head(id, blocks).table, ..step },
        }
    }
}
