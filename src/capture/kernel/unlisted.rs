//! Finds kernel text that no symbol and no record announces: classic BPF, and thunks against indirect target selection.
//!
//! Such text lies among the modules, and so does data. So nothing is copied but the instructions that can be reached
//! from an address at which the flow enters: one that the trace gives, or that of a direct branch in known text.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::core::{Core, PAGE};
use crate::code::kernel_names::ITS_THUNK;
use crate::pt::clock::{Clock, Rates};
use crate::pt::scan::{Dialect, Engine, PsbPeriod, Scanner, TraceEvent};
use crate::stream::{Chunk, Joint, Map, Memory, Record, Ring, RuntimeCode};
use crate::units::{Address, Nanos, Pid};
use crate::x86::{Class, Mode, Reader};

/// Where the kernel puts modules and the code that it generates. With KASLR, the first third is the kernel's own.
const MODULE_AREA: Range<u64> = 0xffff_ffff_a000_0000..0xffff_ffff_ff00_0000;
/// The area fills from its start, so thunks lie within this distance of that or of other text.
const THUNK_REACH: u64 = 64 << 20;
/// A branch that goes further leaves the piece of text.
const MAX_SIZE: u64 = 256 << 10;
/// How a program that has been converted from classic BPF clears its registers and takes its argument.
const CLASSIC_PROLOGUE: &[u8] = b"\x31\xc0\x45\x31\xed\x48\x89\xfb";
const REGISTERS: [&str; 16] =
    ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"];
/// Scanning the trace may take one part in so many of the time, and this much at one go.
const TIME_SHARE: u32 = 4;
const MAX_BURST: Duration = Duration::from_secs(1);
/// The earliest time of a record. Zero would put it before the copy of the kernel.
const SINCE_ALWAYS: Nanos = Nanos(1);

/// Text without a symbol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Found {
    pub start: Address,
    /// INT3 stands for whatever cannot be reached.
    pub bytes: Vec<u8>,
}

impl Found {
    /// The instructions that can be reached from `entry`. `None` unless all of them make sense.
    fn at(entry: Address, core: &Core, is_known: impl Fn(Address) -> bool) -> Option<Found> {
        let mut instructions = BTreeMap::<Address, Vec<u8>>::new();
        let mut pages = BTreeMap::<u64, Vec<u8>>::new();
        let mut pending = vec![entry];
        while let Some(address) = pending.pop() {
            if instructions.contains_key(&address) || address.0.abs_diff(entry.0) > MAX_SIZE || is_known(address) {
                continue;
            }
            let page = address.0 / PAGE * PAGE;
            let bytes = pages.entry(page).or_insert_with(|| core.read(Address(page), PAGE + 16).unwrap_or_default());
            let bytes = bytes.get((address.0 - page) as usize..)?;
            // Memory that has been freed reads as one of these.
            if matches!(bytes, [0, 0, ..] | [0xcc, ..]) {
                continue;
            }
            let insn = Reader::new(bytes, Mode::Bits64).read().ok()?;
            instructions.insert(address, bytes[..insn.length.into()].to_vec());
            let next = address.plus(insn.length.into());
            let target = next.plus(insn.displacement as u64);
            match insn.class {
                Class::Plain | Class::IndirectCall | Class::CallNext => pending.push(next),
                Class::Conditional | Class::Call => pending.extend([target, next]),
                Class::Jump | Class::CallOver => pending.push(target),
                _ => {}
            }
        }
        let start = *instructions.keys().next()?;
        let mut bytes = Vec::new();
        for (address, instruction) in instructions {
            bytes.resize((address.0 - start.0) as usize, 0xcc);
            bytes.extend(instruction);
        }
        Some(Found { start, bytes })
    }

    fn range(&self) -> Range<Address> {
        self.start..self.start.plus(self.bytes.len() as u64)
    }

    /// A thunk is one jump through a register. This gives it the name that the kernel's own static ones have.
    pub fn thunk_name(&self) -> Option<String> {
        let register = match self.bytes[..] {
            [0xff, jump @ 0xe0..=0xe7] => jump - 0xe0,
            [0x41, 0xff, jump @ 0xe0..=0xe7] => jump - 0xe0 + 8,
            _ => return None,
        };
        Some(format!("{ITS_THUNK}{}", REGISTERS[usize::from(register)]))
    }

    pub fn into_code(self, since: Nanos) -> RuntimeCode {
        let (object, name) = match self.thunk_name() {
            Some(name) => ("[thunks]", name),
            None if memchr::memmem::find(&self.bytes[..self.bytes.len().min(64)], CLASSIC_PROLOGUE).is_some() => {
                ("[bpf]", format!("classic_bpf_{:08x}", crc32fast::hash(&self.bytes)))
            }
            None => ("[generated]", format!("unlisted_kernel_code_{:08x}", self.start.0 as u32)),
        };
        RuntimeCode::of(since, Pid(0), self.start, object.into(), Memory::named(self.bytes, name))
    }
}

/// The thunks that direct branches in `text` lead to. `highest` is the end of the known text in the module area.
pub(super) fn thunks_of(
    start: Address,
    text: &[u8],
    highest: Address,
    core: &Core,
    is_known: impl Fn(Address) -> bool,
) -> Vec<Found> {
    const START_WITH_KASLR: u64 = 0xffff_ffff_c000_0000;
    let end = highest.0.saturating_add(THUNK_REACH);
    let area =
        if end > START_WITH_KASLR { START_WITH_KASLR..end } else { MODULE_AREA.start..START_WITH_KASLR + THUNK_REACH };
    // Bytes within other instructions look like branches too, but those lead to no thunk.
    let target = |(at, window): (usize, &[u8; 5])| match *window {
        [0xe8 | 0xe9 | 0x80..=0x8f, displacement @ ..] => {
            Some(start.plus(at as u64 + 5).plus(i32::from_le_bytes(displacement) as u64))
        }
        _ => None,
    };
    let targets = text.array_windows().enumerate().filter_map(target).filter(|target| area.contains(&target.0));
    let targets: BTreeSet<Address> = targets.filter(|&target| !is_known(target)).collect();
    let is_jump =
        |&target: &Address| matches!(core.read(target, 2).as_deref(), Some([0xff, 0xe0..=0xe7] | [0x41, 0xff]));
    let found = targets.into_iter().filter(is_jump).filter_map(|target| Found::at(target, core, &is_known));
    found.filter(|found| found.thunk_name().is_some()).collect()
}

#[derive(Clone, Debug)]
enum Known {
    Listed,
    /// It has had no text since then.
    Freed(Nanos),
    Copied(Found),
}

/// Copies unlisted text as the trace reaches it.
#[derive(Debug)]
pub(super) struct Unlisted {
    /// By start, with their ends. Where they overlap, the one that starts last counts.
    ranges: BTreeMap<Address, (Address, Known)>,
    /// What the trace has reached in the module area in this round, in order, but for listed text.
    reached: Vec<Address>,
    seen: BTreeSet<Address>,
    /// For each ring whose last chunk was scanned: its scanner, and the start of a packet that the chunk has cut.
    scanners: BTreeMap<Ring, (Scanner, Vec<u8>)>,
    period: PsbPeriod,
    /// When the copied text was last seen to be there.
    checked: Nanos,
    /// Scanning has used up its share of the time until then.
    paid_until: Instant,
}

impl Unlisted {
    pub fn new(listed: impl Iterator<Item = Range<Address>>) -> Unlisted {
        Unlisted {
            ranges: listed.map(|range| (range.start, (range.end, Known::Listed))).collect(),
            reached: Vec::new(),
            seen: BTreeSet::new(),
            scanners: BTreeMap::new(),
            period: PsbPeriod::default(),
            checked: Nanos(0),
            paid_until: Instant::now(),
        }
    }

    fn known(ranges: &BTreeMap<Address, (Address, Known)>, address: Address) -> Option<&Known> {
        ranges.range(..=address).next_back().filter(|(_, (end, _))| address < *end).map(|(_, (_, known))| known)
    }

    pub fn is_listed(&self, address: Address) -> bool {
        matches!(Unlisted::known(&self.ranges, address), Some(Known::Listed))
    }

    pub fn highest(&self) -> Address {
        self.ranges.values().next_back().map_or(Address(0), |&(end, _)| end)
    }

    fn insert(&mut self, range: Range<Address>, known: Known) {
        self.ranges.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.ranges.insert(range.start, (range.end, known));
    }

    /// `code` has gone into the stream by other means.
    pub fn note(&mut self, code: &RuntimeCode) {
        let known = if code.code.is_some() { Known::Listed } else { Known::Freed(code.since) };
        self.insert(code.start..code.start.plus(code.length), known);
    }

    /// Under a flood, only some of the trace is scanned. Text that runs often is still found.
    pub fn scan(&mut self, chunk: &Chunk) {
        let started = Instant::now();
        let earlier = self.scanners.remove(&chunk.ring).filter(|_| chunk.joint == Joint::Continues);
        if self.paid_until > started + TIME_SHARE * MAX_BURST {
            return;
        }
        let new = || Scanner::new(Engine::best(), Dialect::default(), Clock::new(Rates::default(), 0, None), None);
        let (mut scanner, mut trace) = earlier.unwrap_or_else(|| (new(), Vec::new()));
        trace.extend_from_slice(&chunk.bytes);
        let mut has_more = true;
        while has_more {
            has_more = scanner.scan(&trace, &mut self.period);
            let tips = self.period.items().iter().filter_map(|&item| match self.period.event(item) {
                Some((TraceEvent::Far(to), _)) if to.guest.is_none() => Some(to.address),
                Some(_) => None,
                None => item.tip(),
            });
            for address in tips.filter(|address| MODULE_AREA.contains(&address.0)) {
                if !matches!(Unlisted::known(&self.ranges, address), Some(Known::Listed)) && self.seen.insert(address) {
                    self.reached.push(address);
                }
            }
        }
        let rest = trace[scanner.rewind()..].to_vec();
        self.scanners.insert(chunk.ring, (scanner, rest));
        self.paid_until = self.paid_until.max(started) + TIME_SHARE * started.elapsed();
    }

    /// A round has ended, at `now`. Copies what is new among the text that it has reached.
    pub fn update(&mut self, core: &Core, now: Nanos, out: &mut Vec<Record>) {
        let mut reached = std::mem::take(&mut self.reached);
        self.seen.clear();
        reached.retain(|&address| !self.is_listed(address));
        self.forget_what_has_gone(core, now, out);
        for address in reached {
            if matches!(Unlisted::known(&self.ranges, address), Some(Known::Copied(_))) {
                continue;
            }
            let is_listed = |address| self.is_listed(address);
            let Some(found) = Found::at(address, core, is_listed) else { continue };
            // The kernel puts each program at a random place in its slot, so it may only overlap an earlier one.
            let range = found.range();
            let earlier = self.ranges.range(..range.end).rev().take_while(|(_, (end, _))| *end > range.start);
            let freed =
                earlier.filter_map(|(_, (_, known))| if let Known::Freed(time) = known { Some(*time) } else { None });
            let since = freed.max().unwrap_or_default() + SINCE_ALWAYS;
            let thunks = thunks_of(found.start, &found.bytes, self.highest(), core, is_listed);
            self.insert(range, Known::Copied(found.clone()));
            out.extend(thunks.into_iter().chain([found]).map(|found| Record::RuntimeCode(found.into_code(since))));
        }
    }

    /// Nothing announces that such text is freed, so each copy is compared with the kernel's memory.
    fn forget_what_has_gone(&mut self, core: &Core, now: Nanos, out: &mut Vec<Record>) {
        const TRAP: u8 = 0xcc;
        let since = std::mem::replace(&mut self.checked, now) + Nanos(1);
        for (&start, (_, known)) in &mut self.ranges {
            let Known::Copied(Found { bytes: copy, .. }) = known else { continue };
            let length = copy.len() as u64;
            let bytes = core.read(start, length).unwrap_or_default();
            if !bytes.is_empty() && copy.iter().zip(&bytes).all(|(&old, &new)| old == TRAP || old == new) {
                continue;
            }
            if bytes.iter().any(|&byte| byte != TRAP && byte != 0) {
                let path = Map::REPLACED.into();
                out.push(Record::RuntimeCode(RuntimeCode { since, pid: Pid(0), start, length, path, code: None }));
            }
            *known = Known::Freed(now);
        }
    }
}
