//! What the walker would do, worked out once and kept in tables.
//!
//! Each block that a path starts from has a table, indexed directly by the next few TNT bits. It holds *steps*: the
//! path that those bits select, up to the first call, return, indirect branch or change of function. Steps are worked
//! out on first use.
//! A table whose hot steps use up all its bits is replaced by a wider one, and the old one stays valid.

use std::ops::Range;

use super::sites::StepSites;
use crate::code::Role;
use crate::flow::blocks::{Block, BlockCounts, BlockId, Blocks, Exit, Times};
use crate::flow::tag::{Destination, Tag};
use crate::flow::tail_call::TailCall;
use crate::x86::Class;

/// Past this many steps, a decoder starts afresh.
const MAX_STEPS: usize = 1 << 22;
/// The most TNT bits that index one table.
const MAX_WIDTH: u32 = 10;
/// About how often a step is taken between two calls of `Steps::refresh` for it.
const REFRESH_INTERVAL: u16 = 2048;

/// The index of a table's first step, above six bits of shift that turn 63 TNT bits into an index within the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Table(u32);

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

    fn indices(self) -> Range<usize> {
        self.first()..self.first() + (1 << self.width())
    }

    /// The index of the step for the TNT bits in `window`, which has the oldest highest.
    #[inline]
    pub fn index(self, window: u64) -> usize {
        self.first() + (window >> 1).wrapping_shr(self.0) as usize
    }
}

/// What the hot loop needs in order to go on at a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    pub table: Table,
    pub destination: Destination,
}

impl Head {
    pub const NONE: Head = Head { table: Table::NONE, destination: Destination::NONE };
}

#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
pub(super) struct Step {
    /// Where it leads, unless it returns or takes a TIP. Otherwise `NONE` means that only the walker can take it.
    pub next: Table,
    /// Where its call returns to.
    pub back: Table,
    pub tag: Tag,
    /// About how often it may be taken before it is refreshed. Zero until it has been worked out.
    countdown: u16,
    pub instructions: u8,
    /// How many TNT bits it uses, that of a compressed return included.
    pub tnt_count: u8,
}

impl Step {
    const UNFILLED: Step = Step {
        next: Table::NONE,
        back: Table::NONE,
        tag: Tag::SAME_FUNCTION,
        countdown: 0,
        instructions: 0,
        tnt_count: 0,
    };

    pub fn is_filled(self) -> bool {
        self.countdown != 0
    }
}

/// Every table that this gives out, in a step or otherwise, is `NONE` or lies wholly within `all()`, which never
/// shrinks. No step both returns and takes a TIP.
#[derive(Debug)]
pub(super) struct Steps {
    steps: Vec<Step>,
    /// The block of each table, at the table's first index.
    owners: Vec<BlockId>,
    /// By block, and always of its latest table.
    heads: Vec<Head>,
    tables: Vec<Table>,
    pub sites: StepSites,
}

impl Default for Steps {
    /// Room that is never touched costs nothing, while growing would touch everything twice.
    fn default() -> Steps {
        Steps {
            steps: Vec::with_capacity(MAX_STEPS),
            owners: Vec::with_capacity(MAX_STEPS),
            heads: Vec::new(),
            tables: Vec::new(),
            sites: StepSites::default(),
        }
    }
}

impl Steps {
    #[inline]
    pub fn all(&self) -> &[Step] {
        &self.steps
    }

    /// Whether to start afresh before the next piece.
    pub fn is_full(&self) -> bool {
        self.steps.len().max(self.sites.len()) > MAX_STEPS
    }

    /// Whether they have grown so far beyond full that the walker must finish the piece alone.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.steps.len().max(self.sites.len()) > 2 * MAX_STEPS
    }

    /// The block at which the steps of `table` start.
    #[inline]
    pub fn owner(&self, table: Table) -> BlockId {
        self.owners[table.first()]
    }

    /// Its table is never `NONE`.
    #[inline]
    pub fn head(&mut self, id: BlockId, blocks: &Blocks) -> Head {
        self.known_head(id).unwrap_or_else(|| self.first_table(id, blocks))
    }

    #[inline]
    pub fn known_head(&self, id: BlockId) -> Option<Head> {
        self.heads.get(id.0 as usize).copied().filter(|head| head.table != Table::NONE)
    }

    #[cold]
    fn first_table(&mut self, id: BlockId, blocks: &Blocks) -> Head {
        let may_need_tnt = matches!(
            blocks[id].exit,
            Exit::By(Class::Conditional | Class::Plain | Class::Jump | Class::CallNext | Class::CallOver)
        );
        self.new_table(id, if may_need_tnt { 2 } else { 0 }, blocks)
    }

    fn new_table(&mut self, id: BlockId, width: u32, blocks: &Blocks) -> Head {
        // Four steps share a cache line.
        let first = self.steps.len().next_multiple_of(1 << width.min(2));
        self.steps.resize(first + (1 << width), Step::UNFILLED);
        self.owners.resize(self.steps.len(), id);
        if self.heads.len() <= id.0 as usize {
            self.heads.resize(id.0 as usize + 1, Head::NONE);
        }
        let destination = Destination::new(blocks[id].number, blocks[id].is_entry);
        let head = Head { table: Table::new(first, width), destination };
        self.heads[id.0 as usize] = head;
        self.tables.push(head.table);
        head
    }

    /// The step at `index` of `table` has been taken so many `times`, or is wanted for the first time.
    pub fn sample(&mut self, table: Table, index: usize, times: u16, blocks: &mut Blocks) {
        let step = &mut self.steps[index];
        match step.countdown.saturating_sub(times) {
            0 if step.instructions == 0 => self.fill(table, index, blocks),
            0 => self.refresh(table, index, blocks),
            countdown => step.countdown = countdown,
        }
    }

    /// Widens the table of a hot step that ends for lack of TNT bits, and points the step at the latest tables.
    fn refresh(&mut self, table: Table, index: usize, blocks: &Blocks) {
        let step = self.steps[index];
        let ran_out = step.tag == Tag::SAME_FUNCTION && u32::from(step.tnt_count) == table.width();
        if ran_out && table.width() < MAX_WIDTH && self.latest(table) == table {
            self.new_table(self.owner(table), table.width() + 2, blocks);
        }
        self.steps[index] =
            Step { next: self.latest(step.next), back: self.latest(step.back), countdown: REFRESH_INTERVAL, ..step };
    }

    /// The newest table of the same block.
    fn latest(&self, table: Table) -> Table {
        if table == Table::NONE { table } else { self.heads[self.owner(table).0 as usize].table }
    }

    fn fill(&mut self, table: Table, index: usize, blocks: &mut Blocks) {
        let tnt_bits = index - table.first();
        let step = self.work_out(self.owner(table), tnt_bits, table.width(), blocks);
        // Neighbours in the cache line that differ only in bits on which the step does not depend get the same step.
        let deciding_bits = u32::from(step.tnt_count - u8::from(step.tag.is_return()));
        let spare_bits = (table.width() - deciding_bits).min(2);
        let first = table.first() + (tnt_bits >> spare_bits << spare_bits);
        let alike = first..first + (1 << spare_bits);
        self.steps[alike.clone()].fill(step);
        if blocks.function(self.owner(table)).has_sites {
            let mut path = Vec::new();
            self.for_each_block(table, index, blocks, |_, block, _| path.push(block));
            self.sites.set(alike, &path);
        }
    }

    /// Empties the tables of the blocks that `is_outdated` picks. The tables stay valid.
    pub fn forget(&mut self, is_outdated: impl Fn(BlockId) -> bool) {
        for table in &self.tables {
            if is_outdated(self.owners[table.first()]) {
                self.steps[table.indices()].fill(Step::UNFILLED);
            }
        }
    }

    /// Adds the blocks of each step to `counts`, as many times as `taken` has at the step's index.
    pub fn expand(&self, taken: &[u64], blocks: &mut Blocks, counts: &mut BlockCounts) {
        for &table in &self.tables {
            for index in table.indices() {
                if let Some(&times @ 1..) = taken.get(index) {
                    self.for_each_block(table, index, blocks, |id, _, is_taken| {
                        counts.add(id, Times { ran: times, taken: if is_taken { times } else { 0 } });
                    });
                }
            }
        }
    }

    /// Calls `visit` with each block of a step, and with whether that ends in a conditional branch that is taken.
    fn for_each_block(
        &self,
        table: Table,
        index: usize,
        blocks: &mut Blocks,
        mut visit: impl FnMut(BlockId, Block, bool),
    ) {
        let mut tnt_bits = (0..table.width()).rev().map(|bit| (index - table.first()) >> bit & 1 != 0);
        let mut id = self.owner(table);
        let mut instructions = self.steps[index].instructions;
        while instructions != 0 {
            let block = blocks[id];
            let is_taken = block.exit == Exit::By(Class::Conditional) && tnt_bits.next() == Some(true);
            visit(id, block, is_taken);
            instructions -= block.instructions;
            if instructions != 0 {
                id = blocks.successor(id, block.fixed_way().unwrap_or(is_taken));
            }
        }
    }

    /// Follows the flow from block `id` by the low `width` of `tnt_bits`. Stops before any block that needs the walker.
    fn work_out(&mut self, mut id: BlockId, tnt_bits: usize, width: u32, blocks: &mut Blocks) -> Step {
        let function = blocks[id].place.function;
        let mut step = Step { countdown: 64 << (width / 2), ..Step::UNFILLED };
        loop {
            let block = blocks[id];
            let Exit::By(class) = block.exit else { break };
            if block.is_endless || block.switches_stack || block.role.is_scheduling() || block.role == Role::SplitStack
            {
                break;
            }
            let Some(instructions) = step.instructions.checked_add(block.instructions) else { break };
            let mut longer = Step { instructions, ..step };
            let taken = match (class, block.fixed_way()) {
                (_, Some(taken)) => taken,
                (Class::Conditional, _) if u32::from(step.tnt_count) == width => break,
                (Class::Conditional, _) => {
                    longer.tnt_count += 1;
                    tnt_bits >> (width - u32::from(longer.tnt_count)) & 1 != 0
                }
                (Class::Return, _) => return Step { tag: Tag::RETURN, tnt_count: step.tnt_count + 1, ..longer },
                (Class::IndirectJump, _) => {
                    return Step {
                        tag: Tag::indirect_jump(block.number, TailCall::indirect_from(block.role)),
                        ..longer
                    };
                }
                (Class::IndirectCall, _) => false,
                _ => break,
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
                longer.back = self.head(back, blocks).table;
            }
            if class == Class::IndirectCall {
                return Step { tag: Tag::INDIRECT_CALL, ..longer };
            }
            if class == Class::Call || blocks[next].place.function != function {
                let Head { table, destination } = self.head(next, blocks);
                let tag = if class == Class::Call { Tag::call(destination) } else { Tag::tail(destination) };
                return Step { next: table, tag, ..longer };
            }
            step = longer;
            id = next;
        }
        match step.instructions {
            0 => Step { countdown: 1, ..step },
            _ => Step { next: self.head(id, blocks).table, ..step },
        }
    }
}
