//! Compiles each block to a comparison and a jump, when the flow first comes to it.
//!
//! Blocks are laid end to end along the way that the trace takes. A call is a call and a return is a return, so the
//! processor's own predictors follow the traced program. Any other way leads to a stub, at which the machine stops.

use rustc_hash::FxHashMap;

use super::native::{Code, Label, MAX_NUMBER, TargetKey};
use super::paths::{PathEnd, Paths};
use super::tokens::Token;
use crate::code::Role;
use crate::flow::blocks::{Block, BlockId, Blocks, Exit};
use crate::flow::tail_call::TailCall;
use crate::x86::Class;

/// So many blocks are compiled at once, and so many of them without tokens that show the way.
const MAX_BLOCKS: usize = 128;
const MAX_GUESSES: usize = 3;

/// What has run, and is not yet in the registers. Among blocks that lie end to end, that is known without counting.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lag {
    pub tokens: i8,
    pub instructions: i8,
    /// Stands for the instructions where lines are followed.
    pub path: Option<PathEnd>,
}

/// A place at which the machine stops. None of `block` has run there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stub {
    pub block: BlockId,
    pub lag: Lag,
    pub kind: StubKind,
}

/// Each `branch` is the end of the one that leads to the stub. Each `start` is that of the block's code.
#[derive(Clone, Copy, Debug)]
pub(super) enum StubKind {
    /// Only the walker can take the block.
    Walker,
    /// The block has yet to be compiled.
    Onward {
        branch: Label,
    },
    /// The same for one that has just been called, and has no frame yet.
    Callee {
        branch: Label,
    },
    /// The token is not the one that was expected.
    Conditional {
        branch: Label,
        expected_taken: bool,
    },
    Return {
        start: Label,
        branch: Label,
    },
    /// The token is no TIP's, or its target is not known.
    Indirect {
        start: Label,
    },
}

/// How the flow comes to a block from code that does not know its lag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Entry {
    /// From within its function.
    Plain,
    Call,
    Tail(TailCall),
}

/// Where the code of a block starts, and with which lag.
#[derive(Clone, Copy, Debug)]
struct Start {
    label: Label,
    tokens: i8,
    instructions: i8,
}

/// What must follow the code of a block.
enum After {
    Block(BlockId, Lag),
    Nothing,
}

/// All that is known of the generated code.
#[derive(Debug, Default)]
pub(super) struct Compiled {
    /// Whether it counts each block.
    pub counts_blocks: bool,
    /// By block.
    starts: Vec<Option<Start>>,
    entries: FxHashMap<(BlockId, Entry), Label>,
    /// The first block of each callee, by where the machine resumes once that has a frame, in order.
    callees: Vec<(Label, BlockId)>,
    /// By number.
    pub stubs: Vec<Stub>,
    pub paths: Paths,
}

impl Compiled {
    pub fn new(counts_blocks: bool) -> Compiled {
        Compiled { counts_blocks, ..Compiled::default() }
    }

    /// The block that comes next, if the machine has stopped at `label` to make a frame for it.
    pub fn callee_at(&self, label: Label) -> Option<BlockId> {
        self.callees.binary_search_by_key(&label, |&(start, _)| start).ok().map(|index| self.callees[index].1)
    }
}

/// The class of the branch that ends `block`, unless only the walker can take it.
#[inline]
pub(super) fn class_of(id: BlockId, block: &Block) -> Option<Class> {
    let Exit::By(class) = block.exit else { return None };
    let is_far = matches!(class, Class::Far | Class::SystemCall | Class::SystemReturn | Class::VmEntry);
    let has_rule = block.switches_stack || block.role.is_scheduling() || block.role == Role::SplitStack;
    (!is_far && !has_rule && !block.is_endless && is_numbered(id, block)).then_some(class)
}

#[inline]
pub(super) fn is_numbered(id: BlockId, block: &Block) -> bool {
    id.0.max(block.number.0) < MAX_NUMBER
}

/// Each of its methods adds a bounded amount of code. Ask [`Compiler::is_full`] between them.
pub(super) struct Compiler<'a> {
    pub compiled: &'a mut Compiled,
    pub code: &'a mut Code,
    pub blocks: &'a mut Blocks,
}

impl Compiler<'_> {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.code.is_full() || self.compiled.paths.is_full()
    }

    /// The code that comes to `id` by `entry`. The trace goes on with the tokens `ahead`; without any, nothing further
    /// is compiled yet.
    #[inline]
    pub fn entry(&mut self, id: BlockId, entry: Entry, ahead: &[Token]) -> Label {
        self.compiled.entries.get(&(id, entry)).copied().unwrap_or_else(|| self.new_entry(id, entry, ahead))
    }

    fn new_entry(&mut self, id: BlockId, entry: Entry, ahead: &[Token]) -> Label {
        let mut label = self.code.here();
        match entry {
            Entry::Plain => {}
            Entry::Tail(how) => self.code.enter(self.blocks.function(id), Some(how)),
            Entry::Call => {
                let (start, resumes) = self.code.callee(self.blocks.function(id));
                self.compiled.callees.push((resumes, id));
                label = start;
            }
        }
        self.compiled.entries.insert((id, entry), label);
        self.go_on(id, Lag::default(), ahead);
        label
    }

    /// Compiles the block of a [`StubKind::Onward`].
    pub fn onward(&mut self, stub: Stub, branch: Label, ahead: &[Token]) -> Label {
        let label = self.code.here();
        self.code.redirect(branch, label);
        self.go_on(stub.block, stub.lag, ahead);
        label
    }

    /// Compiles the other way of the conditional branch at stub `number`, whose token is the first `ahead`.
    /// `None` if only the walker can go that way.
    pub fn other_way(&mut self, number: usize, branch: Label, is_taken: bool, ahead: &[Token]) -> Option<Label> {
        let Stub { block: id, lag, .. } = self.compiled.stubs[number];
        let next = self.successor(id, is_taken)?;
        self.code.redirect(branch, self.code.here());
        self.code.expect_other_tnt(!is_taken, Code::stub_numbered(number));
        let label = self.code.here();
        let lag = self.pass(id, lag, Some(is_taken));
        let lag = self.cross(id, next, lag);
        self.go_on(next, lag, &ahead[1..]);
        Some(label)
    }

    /// Has the return at stub `number` take a TIP too, unless it does already.
    pub fn return_by_tip(&mut self, number: usize, branch: Label) {
        let stub = &mut self.compiled.stubs[number];
        if let StubKind::Return { start, .. } = stub.kind {
            stub.kind = StubKind::Indirect { start };
            self.code.redirect(branch, self.code.here());
            self.code.expect_return_by_tip(stub.lag.tokens, Code::stub_numbered(number));
            self.code.jump(branch);
        }
    }

    /// Lays blocks end to end from `id` on, until one has been compiled before or leads to where only the trace can say.
    fn go_on(&mut self, mut id: BlockId, mut lag: Lag, mut ahead: &[Token]) {
        let mut guesses = if ahead.is_empty() { MAX_GUESSES } else { 0 };
        for count in 0.. {
            let block = self.blocks[id];
            let is_lag_full =
                lag.tokens == i8::MAX || lag.instructions.checked_add_unsigned(block.instructions).is_none();
            if is_lag_full || lag.path.is_some_and(|path| !self.compiled.paths.can_extend(path)) {
                lag = self.catch_up(lag);
            }
            // A path cannot be joined, so its blocks are compiled once more.
            if let Some(&Some(start)) = self.compiled.starts.get(id.0 as usize).filter(|_| lag.path.is_none()) {
                self.code.advance(lag.tokens - start.tokens, lag.instructions - start.instructions);
                return self.code.jump(start.label);
            }
            guesses += usize::from(ahead.is_empty());
            if guesses > MAX_GUESSES || count == MAX_BLOCKS {
                let stub = self.code.stub();
                self.code.jump(stub);
                return self.describe(id, lag, StubKind::Onward { branch: self.code.here() });
            }
            if lag.path.is_none() {
                let starts = &mut self.compiled.starts;
                starts.resize(starts.len().max(id.0 as usize + 1), None);
                starts[id.0 as usize] =
                    Some(Start { label: self.code.here(), tokens: lag.tokens, instructions: lag.instructions });
            }
            match class_of(id, &block).and_then(|class| self.block(id, class, lag, &mut ahead)) {
                Some(After::Block(next, its_lag)) => (id, lag) = (next, its_lag),
                Some(After::Nothing) => return,
                None => {
                    let stub = self.code.stub();
                    self.code.jump(stub);
                    return self.describe(id, lag, StubKind::Walker);
                }
            }
        }
    }

    /// Compiles one block. `None` if only the walker can take it; nothing has then been added.
    fn block(&mut self, id: BlockId, class: Class, lag: Lag, ahead: &mut &[Token]) -> Option<After> {
        let start = self.code.here();
        let (next, lag) = match class {
            Class::Conditional => {
                let tnt = ahead.first().and_then(|token| token.tnt());
                *ahead = if tnt.is_some() { &ahead[1..] } else { &[] };
                let expected_taken = tnt.unwrap_or(false);
                let next = self.successor(id, expected_taken)?;
                let stub = self.code.stub();
                self.code.expect_tnt(lag.tokens, expected_taken, stub);
                self.describe(id, lag, StubKind::Conditional { branch: self.code.here(), expected_taken });
                (next, self.pass(id, lag, Some(expected_taken)))
            }
            Class::Call => {
                let (callee, back) = (self.successor(id, true)?, self.block_after_call(id)?);
                let lag = self.pass(id, lag, None);
                self.catch_up(lag);
                if let Some(&entry) = self.compiled.entries.get(&(callee, Entry::Call)) {
                    self.code.call(entry, back);
                } else {
                    let stub = self.code.stub();
                    self.code.call(stub, back);
                    self.describe(callee, Lag::default(), StubKind::Callee { branch: self.code.here() });
                }
                *ahead = &[];
                (back, Lag::default())
            }
            Class::Return => {
                let stub = self.code.stub();
                self.code.expect_plain_return(stub);
                self.code.expect_tnt(lag.tokens, true, stub);
                self.describe(id, lag, StubKind::Return { start, branch: self.code.here() });
                let lag = self.pass(id, lag, Some(false));
                self.catch_up(lag);
                self.code.go_back();
                return Some(After::Nothing);
            }
            Class::IndirectCall => {
                let back = self.block_after_call(id)?;
                self.take_tip(id, TargetKey::CALL, lag);
                self.code.call_target(back);
                *ahead = &[];
                (back, Lag::default())
            }
            Class::IndirectJump => {
                self.take_tip(id, TargetKey::jump_from(self.blocks[id].number), lag);
                self.code.jump_to_target();
                return Some(After::Nothing);
            }
            _ => (self.successor(id, self.blocks[id].fixed_way()?)?, self.pass(id, lag, None)),
        };
        Some(After::Block(next, self.cross(id, next, lag)))
    }

    fn take_tip(&mut self, id: BlockId, key: TargetKey, lag: Lag) {
        let (start, stub) = (self.code.here(), self.code.stub());
        self.code.expect_tip(lag.tokens, key, stub);
        self.describe(id, lag, StubKind::Indirect { start });
        let lag = self.pass(id, lag, Some(false));
        self.catch_up(lag);
    }

    /// Says what the latest stub stands for.
    #[inline]
    fn describe(&mut self, block: BlockId, lag: Lag, kind: StubKind) {
        self.compiled.stubs.push(Stub { block, lag, kind });
    }

    /// `None` if only an address space can tell.
    #[inline]
    fn successor(&mut self, id: BlockId, is_taken: bool) -> Option<BlockId> {
        let next = self.blocks.successor(id, is_taken);
        (self.blocks[next].exit != Exit::Outside && is_numbered(next, &self.blocks[next])).then_some(next)
    }

    /// `None` if the call is its function's last instruction.
    fn block_after_call(&mut self, id: BlockId) -> Option<BlockId> {
        self.successor(id, false).filter(|&back| self.blocks[back].number == self.blocks[id].number)
    }

    /// Block `id` has run. If it has used a token, `taken` says whether that was for a conditional branch that is taken.
    #[inline]
    fn pass(&mut self, id: BlockId, lag: Lag, taken: Option<bool>) -> Lag {
        if self.compiled.counts_blocks {
            self.code.count(id, taken == Some(true));
        }
        let (block, tokens) = (&self.blocks[id], lag.tokens + i8::from(taken.is_some()));
        if self.blocks.function(id).has_sites {
            Lag { tokens, path: Some(self.compiled.paths.extend(lag.path, block, taken.is_some().into())), ..lag }
        } else {
            Lag { tokens, instructions: lag.instructions + block.instructions as i8, ..lag }
        }
    }

    /// The flow goes `from` one block `to` another by a direct branch, which is a tail call if they differ in function.
    #[inline]
    fn cross(&mut self, from: BlockId, to: BlockId, lag: Lag) -> Lag {
        if self.blocks[from].shares_frame_with(&self.blocks[to]) {
            return lag;
        }
        let lag = self.catch_up(lag);
        self.code.enter(self.blocks.function(to), Some(TailCall::direct(self.blocks[to].is_entry)));
        lag
    }

    /// Brings the registers up to date.
    #[inline]
    fn catch_up(&mut self, lag: Lag) -> Lag {
        self.code.advance(lag.tokens, lag.instructions);
        if let Some(PathEnd(end)) = lag.path {
            self.code.pass_path(end.get());
        }
        Lag::default()
    }
}
