//! The subroutines that all generated code shares. They stand at its start.
//!
//! Those for calls, tail calls and returns do what [`FunctionSums`](crate::flow::FunctionSums) would in the plain cases,
//! or else write the log. In any other case they leave, with the transfer's tag in `eax`.

use std::mem::offset_of;

use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError};

use super::layout::{MIX, Registers, Slot, TARGET_BITS, Target};
use crate::flow::fast::tokens::Token;
use crate::flow::sink::Transfer;
use crate::flow::sums::{Frame, Row};
use crate::flow::tag::Tag;
use crate::pt::scan::{Mark, MarkBitmap, ScanItem};

/// A deferred TIP waits for one TNT packet, which holds no more bits than this.
const MAX_DEFERRAL: i32 = 47;

macro_rules! register {
    ($field:ident) => {
        qword_ptr(r12 + offset_of!(Registers, $field))
    };
}
pub(super) use register;

/// A field of the running function's row.
macro_rules! row {
    ($field:ident) => {
        r15 + r13 + offset_of!(Row, $field)
    };
}

/// A field of the top frame.
macro_rules! frame {
    ($field:ident) => {
        r14 + offset_of!(Frame, $field)
    };
}

pub(super) type Routine = CodeLabel;
type Assembled = Result<(), IcedError>;

#[derive(Debug)]
pub(super) struct Routines {
    /// The host jumps here, with its own way back on its stack.
    pub resume: Routine,
    /// Stops the machine, which will resume by returning from here.
    pub leave: Routine,
    /// These take a tag in `eax`.
    pub call: Routine,
    pub call_thunk: Routine,
    pub tail_call: Routine,
    pub tail_call_thunk: Routine,
    pub fall_into: Routine,
    pub out_of_thunk: Routine,
    /// For what the sums cannot take: a path, or the entry of a watched function.
    pub only_log: Routine,
    /// Jumped to, in place of a return.
    pub go_back: Routine,
    /// The same as `call` and `go_back`, but quicker while logging.
    pub log_call: Routine,
    pub log_return: Routine,
    /// These take the address of a token in `rcx`, and set ZF if they succeed.
    pub take_deferred_tip: Routine,
    pub return_by_tip: Routine,
}

/// The routines that others use.
#[derive(Clone, Copy)]
struct Shared {
    leave: CodeLabel,
    log: CodeLabel,
    read_clock: CodeLabel,
}

/// How a frame is entered.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WayIn {
    Call,
    CallThunk,
    TailCall,
    TailCallThunk,
    FallInto,
}

pub(super) fn assemble() -> Result<(CodeAssemblerResult, Routines), IcedError> {
    let a = &mut CodeAssembler::new(64)?;
    let mut routine = |write: &dyn Fn(&mut CodeAssembler) -> Assembled| {
        let mut label = a.create_label();
        a.set_label(&mut label)?;
        write(a).map(|()| label)
    };
    let leave = routine(&leave)?;
    let shared =
        Shared { leave, log: routine(&|a| log(a, leave).and_then(|()| a.ret()))?, read_clock: routine(&read_clock)? };
    let (call, go_back) = (routine(&|a| enter(a, WayIn::Call, shared))?, routine(&|a| go_back(a, shared))?);
    let tail_call = routine(&|a| enter(a, WayIn::TailCall, shared))?;
    let routines = Routines {
        resume: routine(&resume)?,
        leave,
        call,
        call_thunk: routine(&|a| enter(a, WayIn::CallThunk, shared))?,
        tail_call,
        out_of_thunk: routine(&|a| out_of_thunk(a, call, tail_call))?,
        tail_call_thunk: routine(&|a| enter(a, WayIn::TailCallThunk, shared))?,
        fall_into: routine(&|a| enter(a, WayIn::FallInto, shared))?,
        only_log: routine(&|a| log_or(a, leave, leave).and_then(|()| a.ret()))?,
        go_back,
        log_call: routine(&|a| log_or(a, call, leave).and_then(|()| a.ret()))?,
        log_return: routine(&|a| {
            a.mov(eax, Tag::RETURN.0)?;
            log_or(a, go_back, go_back)?;
            pop_slot(a)
        })?,
        take_deferred_tip: routine(&take_deferred_tip)?,
        return_by_tip: routine(&return_by_tip)?,
    };
    Ok((a.assemble_options(0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?, routines))
}

/// The registers that generated code changes.
fn changing() -> [(AsmRegister64, AsmMemoryOperand); 8] {
    [
        (rsi, register!(token)),
        (rdi, register!(item)),
        (rbx, register!(instructions)),
        (r8, register!(next_mark)),
        (r9, register!(elapsed)),
        (r11, register!(target)),
        (r14, register!(frame)),
        (rsp, register!(stack)),
    ]
}

fn resume(a: &mut CodeAssembler) -> Assembled {
    a.mov(register!(host_stack), rsp)?;
    let others = [(r10, register!(context)), (r13, register!(row)), (r15, register!(rows)), (rbp, register!(counts))];
    changing().into_iter().chain(others).try_for_each(|(register, saved)| a.mov(register, saved))?;
    a.mov(edx, u32::from_le_bytes([Token::NotTaken as u8, Token::Taken as u8, 0, 0]))?;
    a.ret()
}

/// Neither way is a call of the host's, so the processor's prediction of returns stays true to generated code.
fn leave(a: &mut CodeAssembler) -> Assembled {
    a.mov(register!(tag), rax)?;
    changing().into_iter().try_for_each(|(register, saved)| a.mov(saved, register))?;
    a.mov(rsp, register!(host_stack))?;
    a.pop(rax)?;
    a.jmp(rax)
}

fn log(a: &mut CodeAssembler, leave: CodeLabel) -> Assembled {
    a.cmp(r14, register!(frame_limit))?;
    a.ja(leave)?;
    a.cmp(rsp, register!(stack_limit))?;
    a.jb(leave)?;
    a.mov(ecx, esi)?;
    a.sub(ecx, dword_ptr(r12 + offset_of!(Registers, first_token)))?;
    a.mov(qword_ptr(r14 + offset_of!(Transfer, instructions)), rbx)?;
    a.mov(dword_ptr(r14 + offset_of!(Transfer, ordinal)), ecx)?;
    a.mov(dword_ptr(r14 + offset_of!(Transfer, tag)), eax)?;
    a.add(r14, size_of::<Transfer>() as i32)?;
    a.xor(ebx, ebx)
}

/// Logs, and goes on. While summing, or if the log is full, it jumps instead.
fn log_or(a: &mut CodeAssembler, if_summing: CodeLabel, if_full: CodeLabel) -> Assembled {
    a.cmp(register!(is_logging), 0)?;
    a.je(if_summing)?;
    log(a, if_full)
}

/// Looks the time up as [`Stamps::at`](crate::pt::scan::Stamps::at) does, and charges it to the running function.
fn read_clock(a: &mut CodeAssembler) -> Assembled {
    const _: () = assert!(size_of::<Mark>() == 3 * 8 && size_of::<MarkBitmap>() == 8);
    a.mov(ecx, esi)?;
    a.sub(ecx, dword_ptr(r12 + offset_of!(Registers, first_token)))?;
    a.mov(r11d, ecx)?;
    a.shr(r11d, 5)?;
    a.mov(r8, register!(mark_index))?;
    a.lea(r8, ptr(r8 + r11 * 8))?;
    a.mov(r11d, dword_ptr(r8 + offset_of!(MarkBitmap, bitmap)))?;
    a.not(ecx)?;
    a.shl(r11d, cl)?;
    a.popcnt(r11d, r11d)?;
    a.add(r11d, dword_ptr(r8 + offset_of!(MarkBitmap, before)))?;
    a.lea(r11, ptr(r11 + r11 * 2))?;
    a.shl(r11, 3)?;
    a.add(r11, register!(marks))?;

    a.mov(rcx, qword_ptr(r11 + offset_of!(Mark, time)))?;
    a.sub(rcx, register!(time_at_zero))?;
    a.sub(r9, rcx)?;
    a.sub(qword_ptr(row!(ticks)), r9)?;
    a.mov(r9, rcx)?;

    a.mov(rcx, qword_ptr(r11 + offset_of!(Mark, cycles)))?;
    a.mov(r8, register!(cycles))?;
    a.mov(register!(cycles), rcx)?;
    a.sub(rcx, r8)?;
    a.add(qword_ptr(row!(cycles)), rcx)?;

    a.mov(r8d, dword_ptr(r11 + size_of::<Mark>() + offset_of!(Mark, ordinal)))?;
    a.add(r8, register!(first_token))?;
    a.ret()
}

/// Charges the running function, and goes on with `sum`. While logging, `r8` is zero. So the test for whether the
/// clock is due also leads to `log`, at no cost to the sums.
fn charge_then(
    a: &mut CodeAssembler,
    (log, read_clock): (CodeLabel, CodeLabel),
    sum: impl FnOnce(&mut CodeAssembler) -> Assembled,
) -> Assembled {
    let [mut is_due, mut has_time] = [(); 2].map(|()| a.create_label());
    a.cmp(rsi, r8)?;
    a.jae(is_due)?;
    a.set_label(&mut has_time)?;
    charge(a)?;
    sum(a)?;

    a.set_label(&mut is_due)?;
    a.cmp(register!(is_logging), 0)?;
    a.jne(log)?;
    a.call(read_clock)?;
    a.jmp(has_time)
}

fn enter(a: &mut CodeAssembler, way_in: WayIn, Shared { leave, log, read_clock }: Shared) -> Assembled {
    let [mut is_unused, mut is_used] = [(); 2].map(|()| a.create_label());
    let is_call = matches!(way_in, WayIn::Call | WayIn::CallThunk);
    // The tag of a call has no flags, and is the offset of its row as it stands.
    let (callee, callee32) = if is_call { (rax, eax) } else { (rcx, ecx) };
    charge_then(a, (log, read_clock), |a| {
        a.cmp(r14, register!(frame_limit))?;
        a.jae(leave)?;
        if !is_call {
            require_new_frame(a, leave)?;
            a.mov(ecx, eax)?;
            a.and(ecx, !Tag::FLAGS as i32)?;
        }
        a.cmp(byte_ptr(r15 + callee + offset_of!(Row, is_used)), dl)?;
        a.je(is_unused)?;
        a.set_label(&mut is_used)?;
        push_frame(a, way_in, callee32)?;
        a.ret()
    })?;
    a.set_label(&mut is_unused)?;
    a.mov(byte_ptr(r15 + callee + offset_of!(Row, is_used)), 1)?;
    a.mov(r11, register!(used))?;
    a.mov(dword_ptr(r11), callee32)?;
    a.add(register!(used), size_of::<Tag>() as i32)?;
    a.jmp(is_used)
}

/// If the thunk has been called, its frame has no flags. That frame is dropped, and the target is entered as a call.
/// A thunk counts for its caller, so it has no total time to update. While logging there are no frames, and the sink
/// applies the rule.
fn out_of_thunk(a: &mut CodeAssembler, call: CodeLabel, tail_call: CodeLabel) -> Assembled {
    a.cmp(register!(is_logging), 0)?;
    a.jne(tail_call)?;
    a.test(byte_ptr(frame!(tag)), Tag::FLAGS)?;
    a.jne(tail_call)?;
    a.sub(r14, size_of::<Frame>() as i32)?;
    a.and(eax, !Tag::FLAGS as i32)?;
    a.jmp(call)
}

/// `callee` holds the offset of the function's row.
fn push_frame(a: &mut CodeAssembler, way_in: WayIn, callee: AsmRegister32) -> Assembled {
    if !matches!(way_in, WayIn::CallThunk | WayIn::TailCallThunk) {
        a.mov(r13d, callee)?;
    }
    if matches!(way_in, WayIn::Call | WayIn::TailCall) {
        a.inc(dword_ptr(row!(calls)))?;
    }
    a.add(r14, size_of::<Frame>() as i32)?;
    a.mov(rcx, r9)?;
    a.sub(rcx, qword_ptr(row!(total)))?;
    a.mov(qword_ptr(frame!(elapsed_less_total)), rcx)?;
    a.mov(dword_ptr(frame!(row)), r13d)?;
    a.mov(dword_ptr(frame!(tag)), eax)
}

fn charge(a: &mut CodeAssembler) -> Assembled {
    a.add(qword_ptr(row!(instructions)), rbx)?;
    a.xor(ebx, ebx)
}

/// The commonest way through [`Routines::call`], to stand in its place. Any other case goes `elsewhere`.
pub(super) fn plain_call(a: &mut CodeAssembler, elsewhere: u64) -> Assembled {
    a.cmp(rsi, r8)?;
    a.jae(elsewhere)?;
    a.cmp(r14, register!(frame_limit))?;
    a.jae(elsewhere)?;
    a.cmp(byte_ptr(r15 + rax + offset_of!(Row, is_used)), dl)?;
    a.je(elsewhere)?;
    charge(a)?;
    push_frame(a, WayIn::Call, eax)
}

/// The same for [`Routines::go_back`].
pub(super) fn plain_return(a: &mut CodeAssembler, elsewhere: CodeLabel) -> Assembled {
    a.cmp(rsi, r8)?;
    a.jae(elsewhere)?;
    a.test(byte_ptr(frame!(tag)), Tag::FLAGS)?;
    a.jne(elsewhere)?;
    charge(a)?;
    pop_frame(a)?;
    pop_slot(a)
}

fn pop_slot(a: &mut CodeAssembler) -> Assembled {
    a.ret_1((size_of::<Slot>() - size_of::<usize>()) as u32)
}

/// Leaves unless the tail call simply adds a frame. It does unless the chain has a frame of its function, or one that
/// it would replace, or the first frame.
fn require_new_frame(a: &mut CodeAssembler, leave: CodeLabel) -> Assembled {
    let mut next_frame = a.create_label();
    let tag = r11 + offset_of!(Frame, tag);
    a.lea(r11, ptr(r14 + size_of::<Frame>()))?;
    a.set_label(&mut next_frame)?;
    a.sub(r11, size_of::<Frame>() as i32)?;
    a.mov(ecx, eax)?;
    a.and(ecx, Tag::IS_COMPUTED)?;
    a.or(ecx, Tag::RETURNS)?;
    a.test(dword_ptr(tag), ecx)?;
    a.jne(leave)?;
    a.mov(ecx, dword_ptr(tag))?;
    a.xor(ecx, eax)?;
    a.cmp(ecx, Tag::FLAGS)?;
    a.jbe(leave)?;
    a.test(byte_ptr(tag), Tag::IS_TAIL)?;
    a.jne(next_frame)
}

fn pop_frame(a: &mut CodeAssembler) -> Assembled {
    a.mov(rax, r9)?;
    a.sub(rax, qword_ptr(frame!(elapsed_less_total)))?;
    a.mov(qword_ptr(row!(total)), rax)?;
    a.sub(r14, size_of::<Frame>() as i32)?;
    a.mov(r13d, dword_ptr(frame!(row)))
}

fn go_back(a: &mut CodeAssembler, Shared { leave, log, read_clock }: Shared) -> Assembled {
    let [mut logs, mut leaves, mut next_frame, mut has_flags] = [(); 4].map(|()| a.create_label());
    charge_then(a, (logs, read_clock), |a| {
        a.set_label(&mut next_frame)?;
        a.test(byte_ptr(frame!(tag)), Tag::FLAGS)?;
        a.jne(has_flags)?;
        pop_frame(a)?;
        pop_slot(a)?;

        // One return ends a whole chain of tail calls.
        a.set_label(&mut has_flags)?;
        a.test(byte_ptr(frame!(tag)), Tag::IS_WATCHED | Tag::RETURNS)?;
        a.jne(leaves)?;
        pop_frame(a)?;
        a.jmp(next_frame)
    })?;
    for (label, routine) in [(&mut logs, log), (&mut leaves, leave)] {
        a.set_label(label)?;
        a.mov(eax, Tag::RETURN.0)?;
        a.call(routine)?;
        pop_slot(a)?;
    }
    Ok(())
}

/// Looks for the next item's address with the key in `ecx`. If it is there, sets ZF and leaves its value in `r11`.
pub(super) fn look_up_target(a: &mut CodeAssembler) -> Assembled {
    a.mov(r11, qword_ptr(rdi))?;
    a.lea(eax, ptr(r11 + rcx))?;
    a.imul_3(eax, eax, MIX as i32)?;
    a.shr(eax, 32 - TARGET_BITS)?;
    a.shl(eax, size_of::<Target>().ilog2())?;
    a.add(rax, register!(targets))?;
    a.xor(r11, qword_ptr(rax + offset_of!(Target, address)))?;
    a.xor(ecx, dword_ptr(rax + offset_of!(Target, key)))?;
    a.or(rcx, r11)?;
    a.mov(r11d, dword_ptr(rax + offset_of!(Target, value)))
}

/// If a TIP comes after a few TNT bits, moves its token before theirs. It keeps `r11`.
fn take_deferred_tip(a: &mut CodeAssembler) -> Assembled {
    let [mut search, mut found, mut shift, mut done] = [(); 4].map(|()| a.create_label());
    a.push(r11)?;
    a.xor(r11d, r11d)?;
    a.set_label(&mut search)?;
    a.cmp(byte_ptr(rcx + r11), Token::Taken as u32)?;
    a.ja(found)?;
    a.inc(r11d)?;
    a.cmp(r11d, MAX_DEFERRAL)?;
    a.jbe(search)?;
    a.jmp(done)?;

    a.set_label(&mut found)?;
    a.cmp(byte_ptr(rcx + r11), Token::Tip as u32)?;
    a.jne(done)?;
    a.set_label(&mut shift)?;
    a.movzx(eax, byte_ptr(rcx + r11 - 1))?;
    a.mov(byte_ptr(rcx + r11), al)?;
    a.dec(r11d)?;
    a.jne(shift)?;
    a.mov(byte_ptr(rcx), Token::Tip as u32)?;

    a.set_label(&mut done)?;
    a.pop(r11)?;
    a.ret()
}

/// Passes the item of a return that is not compressed, if that leads to where the call was made.
fn return_by_tip(a: &mut CodeAssembler) -> Assembled {
    let mut done = a.create_label();
    a.cmp(byte_ptr(rcx), Token::Tip as u32)?;
    a.jne(done)?;
    a.lea(ecx, ptr(r10 + super::TargetKey::RETURN.0))?;
    look_up_target(a)?;
    a.jne(done)?;
    a.cmp(r11d, dword_ptr(rsp + size_of::<usize>() + offset_of!(Slot, block)))?;
    a.jne(done)?;
    a.lea(rdi, ptr(rdi + size_of::<ScanItem>()))?;
    a.set_label(&mut done)?;
    a.ret()
}
