//! What the walker would do, worked out once and kept in tables.
//!
//! Each block that a path starts from has a table, indexed directly by the next few branch results.
//! An entry is a *step*: the path that those results select, up to the first call, return, indirect
//! branch or change of function. Steps are worked out on first use, and tables that keep running
//! out of results are replaced by wider ones. The old ones stay valid.

use crate::code::FunctionId;
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::sink::Transfer;
use crate::x86::Class;

/// Past this many steps, a decoder starts afresh.
const MAX_STEPS: usize = 1 << 22;
const MAX_WIDTH: u32 = 10;
const SERVICE_INTERVAL: u16 = 2048;

/// A table's first index, above the shift that turns 63 results into an index within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::flow) struct Table(u32);

impl Table {
    /// No table has this value, since no shift is zero.
    pub const NONE: Table = Table(0);

    fn new(first: usize, width: u32) -> Table {
        Table((first as u32) << 6 | (63 - width))
    }

    #[inline]
    pub fn first(self) -> usize {
        self.0 as usize >> 6
    }

    fn width(self) -> u32 {
        63 - (self.0 & 63)
    }

    /// `window` holds the next results, the oldest highest.
    #[inline]
    pub fn index(self, window: u64) -> usize {
        self.first() + (window >> 1).wrapping_shr(self.0) as usize
    }
}

/// What the hot loop needs of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::flow) struct Head {
    pub table: Table,
    /// Its function, with [`Transfer::ENTERS`] if it is the way in.
    pub tag: u32,
}

impl Head {
    pub const NONE: Head = Head { table: Table::NONE, tag: 0 };
}

#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
pub(in crate::flow) struct Step {
    /// Where it leads, unless it returns or takes a target. None if only the walker can take it.
    pub next: Table,
    /// Where its call returns to.
    pub back: Table,
    /// That of its [`Transfer`], with the flags below. An indirect jump has the function that it is in.
    pub tag: u32,
    /// About how often it may be taken before it is serviced. Zero until it has been worked out.
    pub countdown: u16,
    pub instructions: u8,
    /// With that of a compressed return.
    pub tnt_count: u8,
}

impl Step {
    pub const IS_TRANSFER: u32 = FunctionId::LIMIT;
    pub const TAKES_TIP: u32 = FunctionId::LIMIT << 1;
    pub const JUMPS: u32 = FunctionId::LIMIT << 2;
    const UNFILLED: Step =
        Step { next: Table::NONE, back: Table::NONE, tag: 0, countdown: 0, instructions: 0, tnt_count: 0 };
}

/// Every table that this gives out, in a step or otherwise, lies within `steps`, which never shrinks.
#[derive(Debug)]
pub(in crate::flow) struct Steps {
    pub steps: Vec<Step>,
    /// The block of each table, at the table's first index.
    owners: Vec<BlockId>,
    /// By block, and always of its latest table.
    heads: Vec<Head>,
}

impl Default for Steps {
    /// Room that is never touched costs nothing, while growing would touch everything twice.
    fn default() -> Steps {
        Steps { steps: Vec::with_capacity(MAX_STEPS), owners: Vec::with_capacity(MAX_STEPS), heads: Vec::new() }
    }
}

impl Steps {
    pub fn is_full(&self) -> bool {
        self.steps.len() > MAX_STEPS
    }

    /// The piece in hand may finish, up to a point. The walker takes over beyond it.
    pub fn is_exhausted(&self) -> bool {
        self.steps.len() > 2 * MAX_STEPS
    }

    pub fn owner(&self, table: Table) -> BlockId {
        self.owners[table.first()]
    }

    #[inline]
    pub fn head(&mut self, id: BlockId, blocks: &Blocks) -> Head {
        match self.heads.get(id.0 as usize) {
            Some(&head) if head.table != Table::NONE => head,
            _ => self.first_table(id, blocks),
        }
    }

    #[cold]
    fn first_table(&mut self, id: BlockId, blocks: &Blocks) -> Head {
        let goes_on = matches!(
            blocks[id].exit,
            Exit::By(Class::Conditional | Class::Plain | Class::Jump | Class::CallNext | Class::CallOver)
        );
        self.new_table(id, if goes_on { 2 } else { 0 }, blocks)
    }

    fn new_table(&mut self, id: BlockId, width: u32, blocks: &Blocks) -> Head {
        // Four steps share a cache line.
        let first = self.steps.len().next_multiple_of(1 << width.min(2));
        self.steps.resize(first + (1 << width), Step::UNFILLED);
        self.owners.resize(self.steps.len(), id);
        if self.heads.len() <= id.0 as usize {
            self.heads.resize(id.0 as usize + 1, Head::NONE);
        }
        let tag = blocks[id].place.function.0 | if blocks[id].is_entry { Transfer::ENTERS } else { 0 };
        self.heads[id.0 as usize] = Head { table: Table::new(first, width), tag };
        self.heads[id.0 as usize]
    }

    /// The step at `index` of `table` has been taken so many `times`, or is wanted for the first.
    pub fn count(&mut self, table: Table, index: usize, times: u16, blocks: &mut Blocks) {
        match self.steps[index].countdown.saturating_sub(times) {
            0 => self.service(table, index, blocks),
            countdown => self.steps[index].countdown = countdown,
        }
    }

    fn service(&mut self, table: Table, index: usize, blocks: &mut Blocks) {
        let (step, owner) = (self.steps[index], self.owner(table));
        if step.instructions == 0 {
            return self.fill(table, index, blocks);
        }
        let ran_out = step.tag == 0 && u32::from(step.tnt_count) == table.width();
        if ran_out && table.width() < MAX_WIDTH && self.heads[owner.0 as usize].table == table {
            self.new_table(owner, table.width() + 2, blocks);
        }
        let latest =
            |table: Table| if table == Table::NONE { table } else { self.heads[self.owner(table).0 as usize].table };
        self.steps[index] =
            Step { next: latest(step.next), back: latest(step.back), countdown: SERVICE_INTERVAL, ..step };
    }

    fn fill(&mut self, table: Table, index: usize, blocks: &mut Blocks) {
        let tnt_bits = index - table.first();
        let step = self.work_out(self.owner(table), tnt_bits, table.width(), blocks);
        // Neighbours that differ only in results that the step does not use are the same step.
        let spare = (table.width() - u32::from(step.tnt_count - u8::from(step.tag & Transfer::RETURNS != 0))).min(2);
        self.steps[table.first() + (tnt_bits >> spare << spare)..][..1 << spare].fill(step);
    }

    /// Follows the `width` branch `tnt_bits` from block `id`.
    fn work_out(&mut self, mut id: BlockId, tnt_bits: usize, width: u32, blocks: &mut Blocks) -> Step {
        let function = blocks[id].place.function;
        let mut step = Step { countdown: 64 << (width / 2), ..Step::UNFILLED };
        loop {
            let block = blocks[id];
            let (Exit::By(class), false) = (block.exit, block.is_endless || block.role.is_scheduling()) else { break };
            let Some(instructions) = step.instructions.checked_add(block.instructions) else { break };
            let mut longer = Step { instructions, ..step };
            let taken = match (class, block.fixed_way()) {
                (_, Some(taken)) => taken,
                (Class::Conditional, _) if u32::from(step.tnt_count) == width => break,
                (Class::Conditional, _) => {
                    longer.tnt_count += 1;
                    tnt_bits >> (width - u32::from(longer.tnt_count)) & 1 != 0
                }
                (Class::Return, _) => {
                    return Step {
                        tag: Step::IS_TRANSFER | Transfer::RETURNS | Transfer::NESTS,
                        tnt_count: step.tnt_count + 1,
                        ..longer
                    };
                }
                (Class::IndirectJump, _) => {
                    return Step { tag: Step::TAKES_TIP | Step::JUMPS | function.0, ..longer };
                }
                (Class::IndirectCall, _) => false,
                (..) => break,
            };
            let next = blocks.successor(id, taken);
            if blocks[next].exit == Exit::Outside {
                break;
            }
            if matches!(class, Class::Call | Class::IndirectCall) {
                let back = blocks.successor(id, false);
                if blocks[back].exit == Exit::Outside || blocks[back].place.function != function {
                    break;
                }
                (longer.back, longer.tag) = (self.head(back, blocks).table, Step::IS_TRANSFER | Transfer::NESTS);
            }
            if class == Class::IndirectCall {
                return Step { tag: longer.tag | Step::TAKES_TIP, ..longer };
            }
            if class == Class::Call || blocks[next].place.function != function {
                let Head { table, tag } = self.head(next, blocks);
                return Step { next: table, tag: longer.tag | Step::IS_TRANSFER | tag, ..longer };
            }
            (step, id) = (longer, next);
        }
        match step.instructions {
            0 => Step { countdown: 1, ..step },
            _ => Step { next: self.head(id, blocks).table, ..step },
        }
    }
}
