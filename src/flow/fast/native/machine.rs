//! Runs generated code until it stops.
#![allow(unsafe_code)]

use std::arch::asm;
use std::io;

use super::code::{Code, Label};
use super::layout::{MAX_CONTEXTS, MAX_NUMBER, Registers, TARGET_BITS, Target, TargetKey};
use super::stack::{MAX_DEPTH, Stack};
use crate::flow::blocks::{BlockId, Times};
use crate::flow::fast::tokens::Token;
use crate::flow::functions::MetFunctions;
use crate::flow::sink::{Summing, Transfer};
use crate::flow::sums::Frame;
use crate::flow::tag::Tag;
use crate::flow::walk::ReturnStack;
use crate::pt::clock::Stamp;
use crate::pt::scan::{Cursor, PsbPeriod, ScanItem};
use crate::units::{Address, Tsc};

/// It stays in the first-level cache.
const LOG_LENGTH: usize = 512;

/// Why the machine has stopped.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    /// At the stub of this number. It must be told where to resume.
    Stub(usize),
    /// The sink must be told of this, and the machine can then go on.
    Transfer(Tag),
}

/// What generated code reads and counts.
#[derive(Debug)]
pub struct Trace<'a> {
    pub period: &'a PsbPeriod,
    /// Those of `period`.
    pub tokens: &'a mut [Token],
    pub counts: &'a mut Vec<Times>,
}

#[derive(Debug)]
pub struct Machine {
    pub code: Code,
    /// The address of the routine that starts it.
    resume: usize,
    registers: Registers,
    stack: Stack,
    targets: Box<[Target]>,
    log: Box<[Transfer]>,
    /// How many tokens and items have been used. The tokens lag at a stub.
    ordinal: u32,
    item: u32,
}

impl Machine {
    pub fn new(code_bytes: usize) -> io::Result<Machine> {
        let code = Code::new(code_bytes)?;
        Ok(Machine {
            resume: code.resume_address(),
            code,
            registers: Registers::default(),
            stack: Stack::new()?,
            targets: vec![Target::default(); 1 << TARGET_BITS].into(),
            log: vec![Transfer::default(); LOG_LENGTH].into(),
            ordinal: 0,
            item: 0,
        })
    }

    /// Takes on the walker's open `calls`. `code_of` gives the code of a block that one of them returns to.
    #[inline]
    pub fn take_calls(&mut self, calls: &ReturnStack, mut code_of: impl FnMut(BlockId, &mut Code) -> Option<Label>) {
        assert!(calls.open().len() < MAX_DEPTH);
        self.stack.copy_from(calls, |block| code_of(block, &mut self.code).map(|label| self.code.address(label)));
    }

    #[inline]
    pub fn give_calls(&mut self, calls: &mut ReturnStack) {
        self.stack.copy_to(calls);
    }

    /// Where the latest call returns to. `None` if only the walker can take that return.
    pub fn latest_call(&self) -> Option<BlockId> {
        self.stack.latest()
    }

    #[inline]
    pub fn is_too_deep(&self) -> bool {
        self.stack.depth >= MAX_DEPTH
    }

    /// Starts at `cursor`, in the address space that has the number `context`.
    #[inline]
    pub fn start(&mut self, cursor: Cursor, context: usize) {
        assert!(context < MAX_CONTEXTS);
        (self.ordinal, self.item) = (cursor.ordinal(), cursor.item);
        self.registers.context = (context as u64 + 1) * u64::from(MAX_NUMBER + 1);
        self.registers.instructions = 0;
        self.registers.next_mark = 0;
    }

    /// Where it is in the trace, given its `lag`.
    #[inline]
    pub fn cursor(&self, lag: i8) -> Cursor {
        Cursor { bit: self.ordinal.wrapping_add_signed(lag.into()) - self.item, item: self.item }
    }

    /// Takes the instructions that the sink has yet to hear of, given their `lag`.
    #[inline]
    pub fn take_instructions(&mut self, lag: i8) -> u64 {
        std::mem::take(&mut self.registers.instructions).wrapping_add_signed(lag.into())
    }

    #[inline]
    pub fn resume_label(&self) -> Label {
        self.code.label_at(self.stack.resume_address())
    }

    #[inline]
    pub fn resume_at(&mut self, label: Label) {
        self.stack.resume_at(self.code.address(label));
    }

    /// From now on, a branch of the kind `key` to `address` leads to `label`. False if it did already.
    pub fn learn_target(&mut self, key: TargetKey, address: Address, label: Label) -> bool {
        self.learn(key, address, label.0)
    }

    /// The same for a return to `block`.
    pub fn learn_return(&mut self, address: Address, block: BlockId) -> bool {
        self.learn(TargetKey::RETURN, address, block.0)
    }

    fn learn(&mut self, key: TargetKey, address: Address, value: u32) -> bool {
        let target = Target { address: address.0, key: self.registers.context as u32 + key.0, value };
        std::mem::replace(&mut self.targets[target.slot()], target) != target
    }

    pub fn forget_targets(&mut self) {
        self.targets.fill(Target::default());
    }

    /// Runs, and adds the flow to the sums.
    #[inline(always)]
    pub fn sum(&mut self, trace: Trace<'_>, Summing { sums, clock }: Summing<'_>, functions: &MetFunctions) -> Stop {
        sums.reserve_rows(self.code.function_limit);
        let stamps = trace.period.stamps();
        assert!(trace.tokens.len() / 32 < stamps.index.len() && sums.frames[0].tag.is_return());
        let registers = &mut self.registers;
        registers.row = sums.frames[sums.top].row.0.into();
        let frames = sums.frames.as_mut_ptr() as usize;
        registers.frame = frames + sums.top * size_of::<Frame>();
        // Each open call has a frame, so this limits the stack too.
        registers.frame_limit = frames + (sums.frames.len().min(MAX_DEPTH) - 1) * size_of::<Frame>();
        let used = sums.used.as_mut_ptr() as usize;
        registers.used = used + sums.used_count * size_of::<Tag>();
        registers.rows = sums.rows.as_mut_ptr() as usize;
        (registers.marks, registers.mark_index) = (stamps.marks.as_ptr() as usize, stamps.index.as_ptr() as usize);
        (registers.elapsed, registers.cycles) = (sums.elapsed, clock.cycles);
        registers.time_at_zero = Tsc::bits(clock.time).wrapping_sub(sums.elapsed);
        (registers.is_logging, self.code.is_for_sums) = (0, true);

        let stop = self.run(trace);
        let Registers { frame, elapsed, time_at_zero, cycles, .. } = self.registers;
        (sums.top, sums.elapsed) = ((frame - frames) / size_of::<Frame>(), elapsed);
        sums.name_rows((self.registers.used - used) / size_of::<Tag>(), functions);
        *clock = Stamp { time: Tsc::new(time_at_zero.wrapping_add(elapsed)), cycles };
        stop
    }

    /// Runs, and returns the transfers before the stop too.
    #[inline(always)]
    pub fn log(&mut self, trace: Trace<'_>) -> (Stop, &[Transfer]) {
        let log = self.log.as_mut_ptr() as usize;
        let registers = &mut self.registers;
        (registers.frame, registers.frame_limit) = (log, log + (self.log.len() - 1) * size_of::<Transfer>());
        (registers.is_logging, registers.next_mark, self.code.is_for_sums) = (1, 0, false);
        let stop = self.run(trace);
        (stop, &self.log[..(self.registers.frame - log) / size_of::<Transfer>()])
    }

    #[inline(always)]
    fn run(&mut self, Trace { period, tokens, counts }: Trace<'_>) -> Stop {
        assert!(i32::try_from(tokens.len()).is_ok());
        assert!(tokens.last() == Some(&Token::NearEvent) && (self.item as usize) < period.items().len());
        if counts.len() < self.code.block_limit {
            counts.resize(self.code.block_limit, Times::default());
        }
        let registers = &mut self.registers;
        let items = period.items().as_ptr() as usize;
        registers.first_token = tokens.as_mut_ptr() as usize;
        // A lag can put it before the first token.
        registers.token = registers.first_token.wrapping_add_signed(self.ordinal as i32 as isize);
        registers.item = items + self.item as usize * size_of::<ScanItem>();
        registers.counts = counts.as_mut_ptr() as usize;
        registers.targets = self.targets.as_ptr() as usize;
        registers.code = self.code.address(Label(0));
        (registers.stack, registers.stack_limit) = self.stack.pointers();
        // SAFETY: generated code keeps to the rules of this module, and so within the arrays that are borrowed here and
        // by the callers. It comes back to the label with the host's stack, and changes no register that is not named.
        unsafe {
            asm!(
                "push rbx",
                "push rbp",
                "lea rax, [rip + 2f]",
                "push rax",
                "jmp rcx",
                "2:",
                "pop rbp",
                "pop rbx",
                in("rcx") self.resume,
                in("r12") &raw mut *registers,
                out("r13") _,
                out("r14") _,
                out("r15") _,
                clobber_abi("sysv64"),
            );
        }
        self.ordinal = registers.token.wrapping_sub(registers.first_token) as u32;
        self.item = ((registers.item - items) / size_of::<ScanItem>()) as u32;
        self.stack.stop_at(registers.stack);
        Code::stub_before(self.resume_label()).map_or(Stop::Transfer(Tag(self.registers.tag as u32)), Stop::Stub)
    }
}
