//! Where a function is entered and left, so that probes can be put there.

use std::collections::BTreeSet;
use std::ops::Range;

use super::function::Function;
use super::image::Image;
use super::language::Language;
use super::role::Role;
use crate::units::{Address, FileOffset};
use crate::x86::{self, Class, Insn};

/// Tail calls are followed through so many functions.
const MAX_TAIL_CALLEES: usize = 8;

#[derive(Debug)]
pub struct Outline {
    /// An instruction that runs once in each call, with the stack pointer and the arguments as the caller left them.
    pub entry: FileOffset,
    /// Whether it can jump back to that.
    pub loops_to_entry: bool,
    pub is_go: bool,
    /// Its own returns, those of its cold parts included.
    pub returns: Vec<FileOffset>,
    /// Those of the functions that it jumps to.
    pub tail_returns: Vec<FileOffset>,
    /// Whether it may leave by a jump that cannot be followed, such as one through the PLT.
    pub has_hidden_exit: bool,
}

/// An instruction, and where it leads if it is a direct branch.
struct Instruction {
    at: FileOffset,
    next: FileOffset,
    class: Class,
    target: FileOffset,
}

impl Image {
    fn function_at(&self, offset: FileOffset) -> Option<Range<FileOffset>> {
        let text = self.text(offset)?;
        let start = FileOffset(offset.0.checked_add_signed(-text.place.signed_offset())?);
        Some(start..FileOffset(start.0 + self.text(start).map(|own| own.function_bytes.min(own.bytes.len()))? as u64))
    }

    /// `None` if there is anything but instructions. A probe within one would ruin it.
    fn steps(&self, range: Range<FileOffset>) -> Option<Vec<Instruction>> {
        let bytes = self.text(range.start)?.bytes.get(..(range.end.0 - range.start.0) as usize)?;
        let step = |(at, insn): (Address, Insn)| {
            let next = at.plus(insn.length.into());
            let target = FileOffset(next.plus(insn.displacement as u64).0);
            let class = self.class_in_inline_retpoline(FileOffset(at.0), insn.class).unwrap_or(insn.class);
            Instruction { at: FileOffset(at.0), next: FileOffset(next.0), class, target }
        };
        let steps: Vec<Instruction> = x86::instructions(Address(range.start.0), bytes, self.mode).map(step).collect();
        let rest = &bytes[(steps.last()?.next.0 - range.start.0) as usize..];
        rest.iter().all(|&byte| byte == 0).then_some(steps)
    }

    /// That of `function`, which starts at `start`.
    pub fn outline(&self, function: &Function, start: FileOffset) -> Option<Outline> {
        let is_go = function.name.language == Language::Go && function.name.text.contains('.');
        let own = self.function_at(start)?;
        let entry = if is_go { after_stack_check(&self.steps(own.clone())?, start) } else { start };
        let (returns, tail_returns) = (Vec::new(), Vec::new());
        let mut outline =
            Outline { entry, loops_to_entry: false, is_go, returns, tail_returns, has_hidden_exit: false };
        let mut seen = BTreeSet::from([start]);
        let mut pending = vec![(own, true)];
        while let Some((range, is_own)) = pending.pop() {
            let Some(steps) = self.steps(range.clone()).filter(|_| is_own || seen.len() <= MAX_TAIL_CALLEES) else {
                outline.has_hidden_exit = true;
                if is_own { return None } else { continue }
            };
            for Instruction { at, class, target, .. } in steps {
                let is_jump = matches!(class, Class::Jump | Class::Conditional);
                let to = self.text(target).filter(|_| is_jump && !range.contains(&target));
                let is_return_thunk = to.as_ref().is_some_and(|to| to.role == Role::Thunk && self.is_return_thunk(to));
                outline.loops_to_entry |= is_jump && target == entry;
                if class == Class::Return || (class == Class::Jump && is_return_thunk) {
                    (if is_own { &mut outline.returns } else { &mut outline.tail_returns }).push(at);
                } else if let Some(callee) = to
                    .filter(|to| matches!(to.role, Role::Ordinary | Role::Startup | Role::Stub))
                    .and(self.function_at(target))
                {
                    let is_cold_part = self.text(callee.start).is_some_and(|text| !text.is_entry);
                    pending.extend(seen.insert(callee.start).then_some((callee, is_own && is_cold_part)));
                } else {
                    outline.has_hidden_exit |= class == Class::IndirectJump || (is_jump && !range.contains(&target));
                }
            }
        }
        Some(outline)
    }

    /// The instruction after each direct call of the function at `start`.
    pub fn return_sites(&self, start: FileOffset) -> Vec<FileOffset> {
        let mut sites = Vec::new();
        for segment in &self.segments {
            let bytes = self.text(segment.offset).map_or(&[][..], |text| text.bytes);
            for index in memchr::memchr_iter(0xe8, bytes) {
                let next = FileOffset(segment.offset.0 + index as u64 + 5);
                let displacement = bytes[index + 1..].first_chunk().map(|&bytes| i32::from_le_bytes(bytes));
                if displacement.is_some_and(|displacement| next.0.wrapping_add_signed(displacement.into()) == start.0) {
                    // The bytes may lie within another instruction, and a call that never returns may end its function.
                    let steps = self.function_at(FileOffset(next.0 - 5)).and_then(|caller| self.steps(caller));
                    let is_site = |[call, after]: &[Instruction; 2]| call.class == Class::Call && after.at == next;
                    sites.extend(steps.is_some_and(|steps| steps.array_windows().any(is_site)).then_some(next));
                }
            }
        }
        sites
    }

    /// The functions that direct calls and jumps can reach from the one at `start`, with that one.
    pub fn reach(&self, start: FileOffset) -> Vec<Range<FileOffset>> {
        let mut seen = BTreeSet::from([start]);
        let mut reached = Vec::from_iter(self.function_at(start));
        let mut index = 0;
        while let Some(range) = reached.get(index).cloned() {
            let steps = self.steps(range.clone()).into_iter().flatten().filter(|step| !range.contains(&step.target));
            let callees =
                steps.filter(|step| step.target != step.next).filter_map(|step| self.function_at(step.target));
            reached.extend(callees.filter(|callee| seen.insert(callee.start)));
            index += 1;
        }
        reached
    }

    fn is_return_thunk(&self, text: &super::image::Text<'_>) -> bool {
        let name = self.functions.symbol_name((text.place.function.index() - self.first_function) as usize);
        name.is_some_and(|name| name.ends_with(b"return_thunk"))
    }
}

/// A Go function that finds its stack too small has it moved, and then starts again.
fn after_stack_check(steps: &[Instruction], start: FileOffset) -> FileOffset {
    const MAX_CHECK: usize = 6;
    let starts_again = |check: &&Instruction| {
        let mut rest = steps.iter().skip_while(|step| step.at != check.target);
        let branch = rest.find(|step| !matches!(step.class, Class::Plain | Class::Call));
        branch.is_some_and(|branch| branch.class == Class::Jump && branch.target == start)
    };
    let checks = steps.iter().take(MAX_CHECK).filter(|step| step.class == Class::Conditional);
    checks.rev().find(starts_again).map_or(start, |check| check.next)
}
