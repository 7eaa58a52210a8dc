//! The fixed pieces that blocks are compiled to. They are assembled once, and then only copied.

use std::marker::PhantomData;
use std::mem::offset_of;
use std::sync::LazyLock;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::layout::{Registers, Slot};
use super::routines::{self, Routines, look_up_target, register};
use crate::flow::fast::tokens::Token;
use crate::pt::scan::ScanItem;

pub(super) const MAX_LENGTH: usize = 80;
/// So far before `plain_call` lies the code for the other cases: a call, a jump and a `load_tag`.
pub(super) const OTHER_CASES: usize = 15;

/// Machine code that ends in an operand of type `T`, which is filled in when it is copied.
#[derive(Debug)]
pub(super) struct Template<T> {
    pub bytes: [u8; MAX_LENGTH],
    pub length: usize,
    operand: PhantomData<T>,
}

/// The distance from the end of a branch to its target.
#[derive(Debug)]
pub(super) struct Displacement(#[expect(dead_code, reason = "only its size is used")] i32);

/// Operands that make the assembler choose an encoding of their size.
const BYTE: i32 = 0x7b;
const DWORD: i32 = 0x7a7b_7c7d;
const FAR: u64 = 0x7000_0000;
/// Where each template is assembled.
const ORIGIN: u64 = 0x1000;

#[derive(Debug)]
pub(super) struct Templates {
    /// By whether the branch is taken. The operand is the lag of the tokens.
    pub compare_tnt: [Template<i8>; 2],
    pub address_of_token: Template<i8>,
    pub add_tokens: Template<i8>,
    pub add_instructions: Template<i8>,
    pub count: Template<u32>,
    pub load_tag: Template<u32>,
    pub load_key: Template<u32>,
    pub push_block: Template<u32>,
    pub call: Template<Displacement>,
    pub jump: Template<Displacement>,
    pub jump_unless_equal: Template<Displacement>,
    /// After `compare_tnt` of the same index: jumps if the token is no TNT bit at all.
    pub jump_unless_tnt: [Template<Displacement>; 2],
    pub jump_if_walkers_return: Template<Displacement>,
    /// After `load_key`: leaves the value of the next item's target in `r11`, or jumps.
    pub find_target: Template<Displacement>,
    /// After `address_of_token`: calls unless the token is a TIP's.
    pub call_unless_tip: Template<Displacement>,
    /// They pass the item, and go to the label in `r11`.
    pub call_target: Template<()>,
    pub jump_to_target: Template<()>,
    /// After `load_tag`.
    pub plain_call: Template<()>,
    /// It jumps in all other cases.
    pub plain_return: Template<Displacement>,
    pub routines: Routines,
    pub routine_code: CodeAssemblerResult,
}

pub(super) static TEMPLATES: LazyLock<Templates> =
    LazyLock::new(|| assemble().expect("the instructions are fixed, and can be encoded"));

fn template<T>(write: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Result<Template<T>, IcedError> {
    let mut assembler = CodeAssembler::new(64)?;
    write(&mut assembler)?;
    let code = assembler.assemble(ORIGIN)?;
    let operand = &code[code.len() - size_of::<T>()..];
    let displacement = ((FAR - ORIGIN) as i32 - code.len() as i32).to_le_bytes();
    assert!([&[][..], &[BYTE as u8], &DWORD.to_le_bytes(), &displacement].contains(&operand), "it ends in its operand");
    let mut bytes = [0; MAX_LENGTH];
    bytes[..code.len()].copy_from_slice(&code);
    Ok(Template { bytes, length: code.len(), operand: PhantomData })
}

fn take_target(a: &mut CodeAssembler) -> Result<(), IcedError> {
    a.add(rdi, size_of::<ScanItem>() as i32)?;
    a.add(r11, register!(code))
}

fn assemble() -> Result<Templates, IcedError> {
    let (routine_code, routines) = routines::assemble()?;
    Ok(Templates {
        compare_tnt: [template(|a| a.cmp(byte_ptr(rsi + BYTE), dl))?, template(|a| a.cmp(byte_ptr(rsi + BYTE), dh))?],
        address_of_token: template(|a| a.lea(rcx, ptr(rsi + BYTE)))?,
        add_tokens: template(|a| a.add(rsi, BYTE))?,
        add_instructions: template(|a| a.add(rbx, BYTE))?,
        count: template(|a| a.inc(qword_ptr(rbp + DWORD)))?,
        load_tag: template(|a| a.mov(eax, DWORD))?,
        load_key: template(|a| a.lea(ecx, ptr(r10 + DWORD)))?,
        push_block: template(|a| a.push(DWORD))?,
        call: template(|a| a.call(FAR))?,
        jump: template(|a| a.jmp(FAR))?,
        jump_unless_equal: template(|a| a.jne(FAR))?,
        jump_unless_tnt: [template(|a| a.js(FAR))?, template(|a| a.jae(FAR))?],
        jump_if_walkers_return: template(|a| {
            a.cmp(byte_ptr(rsp + offset_of!(Slot, owner)), Slot::WALKER_ONLY)?;
            a.je(FAR)
        })?,
        find_target: template(|a| {
            look_up_target(a)?;
            a.jne(FAR)
        })?,
        call_unless_tip: template(|a| {
            let mut end = a.create_label();
            a.cmp(byte_ptr(rcx), Token::Tip as u32)?;
            a.je(end)?;
            a.call(FAR)?;
            a.set_label(&mut end)?;
            a.zero_bytes()
        })?,
        call_target: template(|a| take_target(a).and_then(|()| a.call(r11)))?,
        jump_to_target: template(|a| take_target(a).and_then(|()| a.jmp(r11)))?,
        plain_call: template(|a| routines::plain_call(a, ORIGIN - OTHER_CASES as u64))?,
        plain_return: template(|a| {
            let mut elsewhere = a.create_label();
            routines::plain_return(a, elsewhere)?;
            a.set_label(&mut elsewhere)?;
            a.jmp(FAR)
        })?,
        routines,
        routine_code,
    })
}
