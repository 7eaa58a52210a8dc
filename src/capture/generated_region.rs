//! Copies an executable mapping that holds no ELF file, again and again, and says what has changed between two copies.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::changes::{INT3, LEAD, differences};
use crate::stream::{Fidelity, Map, Memory, Owner, Record, RuntimeCode, Symbol, printable_path};
use crate::units::{Address, FileOffset, Nanos, ObjectAddress, Thread};

/// Memory is copied in parts of this size, so that a small change costs little.
const PART_SIZE: u64 = 64 << 10;
/// Each part reaches this far into the next, for an instruction that lies in both.
const OVERLAP: u64 = 15;
/// How much of one mapping is read.
const MAX_MAPPING: u64 = 1 << 30;
/// So many bytes of a mapping can be read in every round without holding up the collector.
const MAX_QUICK: u64 = 4 * PART_SIZE;
/// For so long, a new mapping that holds only zeros is read again in every round.
const BLANK_WAIT: Nanos = Nanos(200_000_000);

#[derive(Debug)]
pub struct Region {
    pub map: Map,
    pub since: Nanos,
    stand_in: Option<StandIn>,
    /// When the last reading began that found any memory.
    read_at: Option<Nanos>,
    /// By offset: the time from which each part's latest copy is valid, and that copy.
    parts: BTreeMap<u64, (Nanos, Arc<Memory>)>,
}

/// A source of a mapping's bytes that remains if its process ends before the first reading.
#[derive(Clone, Debug)]
pub enum StandIn {
    /// The file that is mapped.
    File(Arc<File>),
    /// Its first bytes, as they were when the collector came to its record.
    Start(Arc<[u8]>),
}

impl StandIn {
    pub fn start_of(map: &Map, memory: &File) -> Option<StandIn> {
        let mut bytes = vec![0; map.length.min(MAX_QUICK + OVERLAP) as usize];
        memory.read_exact_at(&mut bytes, map.start.0).ok().map(|()| StandIn::Start(bytes.into()))
    }

    /// Reads at `offset` in `map`. What lies past a file's end is zero.
    fn read(&self, map: &Map, offset: u64, buffer: &mut [u8]) -> bool {
        buffer.fill(0);
        match self {
            StandIn::File(file) => file.read_at(buffer, map.offset.0.saturating_add(offset)).is_ok(),
            StandIn::Start(bytes) => {
                let part = bytes.get(offset as usize..offset as usize + buffer.len());
                part.map(|part| buffer.copy_from_slice(part)).is_some()
            }
        }
    }
}

/// What a process has to show at one reading.
#[derive(Clone, Copy)]
pub struct Look<'a> {
    /// `None` once it has ended.
    pub memory: Option<&'a File>,
    /// Those of its perf map, in order of address.
    pub symbols: &'a [Symbol],
    /// Whether the perf map was rewritten, so that the old names were right for their time.
    pub is_renamed: bool,
}

/// No code runs in a stretch of such bytes, so code that comes there or goes from there replaces none.
fn is_blank(byte: u8) -> bool {
    byte == 0 || byte == INT3
}

impl Region {
    pub fn new(map: &Map, stand_in: Option<StandIn>, since: Nanos) -> Region {
        Region { map: map.clone(), since, stand_in, read_at: None, parts: BTreeMap::new() }
    }

    /// The same memory in a forked `child`.
    pub fn inherited(&self, child: Thread, since: Nanos) -> Region {
        Region {
            map: Map { thread: child, ..self.map.clone() },
            since,
            stand_in: None,
            read_at: Some(since),
            parts: self.parts.iter().map(|(&offset, (_, copy))| (offset, (since, Arc::clone(copy)))).collect(),
        }
    }

    pub fn is_unread(&self) -> bool {
        self.read_at.is_none()
    }

    /// Whether it is new and small, and no code has been found in it yet.
    pub fn awaits_code(&self, now: Nanos) -> bool {
        self.parts.is_empty() && self.map.length <= MAX_QUICK && now < self.since + BLANK_WAIT
    }

    /// A forked child shares its parent's copies.
    pub fn held_bytes(&self) -> usize {
        self.parts.values().map(|(_, copy)| PART_SIZE as usize / Arc::strong_count(copy)).sum()
    }

    /// Says that its code is not known from the last reading on.
    pub fn give_up(self) -> Record {
        self.unknown(0, self.map.length, self.read_at.unwrap_or(self.since))
    }

    fn unknown(&self, offset: u64, length: u64, since: Nanos) -> Record {
        let Map { thread, start, ref path, .. } = self.map;
        let (start, path) = (start.plus(offset), path.clone());
        Record::RuntimeCode(RuntimeCode { since, pid: thread.pid, start, length, path, code: None })
    }

    /// Emits the parts whose bytes or names have changed.
    pub fn update(&mut self, look: Look<'_>, now: &impl Fn() -> Nanos, room: &mut usize, out: &mut Vec<Record>) {
        let mut stand_in = self.stand_in.take();
        // The first bytes count as an earlier reading, so that code which has been rewritten since becomes a gap.
        if let Some(start) = stand_in.take_if(|stand_in| matches!(stand_in, StandIn::Start(_))) {
            self.read(Look { memory: None, ..look }, Some(start), now, room, out);
        }
        self.read(look, stand_in, now, room, out);
    }

    fn read(
        &mut self,
        look: Look<'_>,
        stand_in: Option<StandIn>,
        now: &impl Fn() -> Nanos,
        room: &mut usize,
        out: &mut Vec<Record>,
    ) {
        let length = self.map.length.min(MAX_MAPPING);
        let mut buffer = vec![0; (PART_SIZE + OVERLAP) as usize];
        let (last_read, began) = (*self.read_at.get_or_insert(self.since), now());
        for offset in (0..length).step_by(PART_SIZE as usize) {
            let start = self.map.start.plus(offset);
            let buffer = &mut buffer[..(length - offset).min(PART_SIZE + OVERLAP) as usize];
            let is_read = look.memory.is_some_and(|memory| memory.read_exact_at(buffer, start.0).is_ok())
                || stand_in.as_ref().is_some_and(|stand_in| stand_in.read(&self.map, offset, buffer));
            if is_read && !matches!(stand_in, Some(StandIn::Start(_))) {
                self.read_at = Some(began);
            }
            let has_code = is_read && buffer.iter().fold(0, |any, byte| any | byte) != 0;
            let symbols = symbols_within(look.symbols, start, buffer.len() as u64);
            let Some((since, old)) = self.parts.get(&offset).cloned() else {
                if has_code && *room >= PART_SIZE as usize {
                    *room -= PART_SIZE as usize;
                    self.keep(offset, self.since, self.copy(offset, buffer.to_vec(), symbols), out);
                }
                continue;
            };
            let old_bytes = &old.parts[0].bytes;
            let bytes = if has_code { &*buffer } else { old_bytes };
            if old_bytes == bytes && old.symbols == symbols {
                continue;
            }
            let is_kept = |symbol: &Symbol| {
                symbols.binary_search_by_key(&symbol.offset, |new| new.offset).is_ok_and(|at| symbols[at] == *symbol)
            };
            // Other code has taken the place of what was named here, and it can no longer be read.
            if !has_code && !old.symbols.iter().all(is_kept) {
                out.push(self.unknown(offset, PART_SIZE.min(length - offset), last_read));
                self.parts.remove(&offset);
                continue;
            }
            let new = self.copy(offset, bytes.to_vec(), symbols);
            let meanwhile = between(old_bytes, &new);
            let since = if meanwhile != new {
                out.push(self.record(offset, since.max(last_read - LEAD), meanwhile));
                now()
            } else if look.is_renamed && !old.symbols.is_empty() {
                since.max(last_read)
            } else {
                // Code was only added, so the new copy is valid for the old one's time too.
                since
            };
            self.keep(offset, since, new, out);
        }
    }

    fn copy(&self, offset: u64, bytes: Vec<u8>, symbols: Vec<Symbol>) -> Memory {
        let mut copy =
            Memory { symbols, fidelity: Fidelity::Snapshot, unsettled: Some(Vec::new()), ..Memory::of(bytes) };
        let (object, address) = (printable_path(&self.map.path), ObjectAddress(self.map.start.plus(offset).0));
        copy.parts[0].owner = Some(Owner { object, section: None, build_id: None, address });
        copy
    }

    fn record(&self, offset: u64, since: Nanos, copy: Memory) -> Record {
        let code =
            RuntimeCode::of(since, self.map.thread.pid, self.map.start.plus(offset), self.map.path.clone(), copy);
        Record::RuntimeCode(RuntimeCode { length: code.length.min(PART_SIZE), ..code })
    }

    fn keep(&mut self, offset: u64, since: Nanos, copy: Memory, out: &mut Vec<Record>) {
        out.push(self.record(offset, since, copy.clone()));
        self.parts.insert(offset, (since, Arc::new(copy)));
    }
}

/// The copy for the time in which `old` became `new`.
fn between(old: &[u8], new: &Memory) -> Memory {
    /// A longer stretch of zeros or INT3 is memory without code. A shorter one can be part of an instruction.
    const BLANK: usize = 16;
    let mut copy = new.clone();
    let (mut old, bytes) = (old.to_vec(), &mut copy.parts[0].bytes);
    let fill_blanks = |bytes: &mut [u8], other: &[u8]| {
        let is_long = |range: &std::ops::Range<FileOffset>| (range.end.0 - range.start.0) as usize >= BLANK;
        for range in differences(FileOffset(0), bytes, other, |own, _| is_blank(own)).into_iter().filter(is_long) {
            let range = range.start.0 as usize..range.end.0 as usize;
            bytes[range.clone()].copy_from_slice(&other[range]);
        }
    };
    fill_blanks(&mut old, bytes);
    fill_blanks(bytes, &old);
    copy.unsettled = Some(differences(FileOffset(0), &old, bytes, |old, new| old != new));
    copy
}

/// The symbols that overlap `length` bytes at `start`, with offsets from `start`. `symbols` is in order of address.
fn symbols_within(symbols: &[Symbol], start: Address, length: u64) -> Vec<Symbol> {
    let first = symbols.partition_point(|symbol| symbol.offset.0 < start.0).saturating_sub(1);
    let moved = |symbol: &Symbol| {
        let from = symbol.offset.0.saturating_sub(start.0);
        let to = symbol.offset.0.saturating_add(symbol.size).checked_sub(start.0)?;
        (to > from).then(|| Symbol { offset: FileOffset(from), size: to - from, name: symbol.name.clone() })
    };
    symbols[first..]
        .iter()
        .take_while(|symbol| symbol.offset.0 < start.0.saturating_add(length))
        .filter_map(moved)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_is_renamed_after_its_process_has_gone_is_unknown_since_it_was_last_seen() {
        let memory = tempfile::tempfile().unwrap();
        memory.write_all_at(&[0x90; 64], 0).unwrap();
        let code = crate::stream::Code::of_memory("//anon".into(), Memory::of(vec![0x90; 64]));
        let mut region = Region::new(&Map::of(&code, Thread::UNKNOWN, Address(0), 64), None, Nanos(1));
        let mut out = Vec::new();
        for (time, memory, name) in [(10, Some(&memory), "first"), (20, None, "first"), (30, None, "other")] {
            let symbols = &[Symbol { offset: FileOffset(0), size: 8, name: name.into() }];
            let look = Look { memory, symbols, is_renamed: name == "other" };
            region.update(look, &|| Nanos(time), &mut { usize::MAX }, &mut out);
        }
        assert!(matches!(out[..], [_, Record::RuntimeCode(RuntimeCode { since: Nanos(10), code: None, .. })]));
    }

    #[test]
    fn code_is_kept_if_its_process_ends_before_its_names_have_been_read() {
        let memory = tempfile::tempfile().unwrap();
        memory.write_all_at(&[0x90; 64], 0).unwrap();
        let code = crate::stream::Code::of_memory("//anon".into(), Memory::of(Vec::new()));
        let map = Map::of(&code, Thread::UNKNOWN, Address(0), 64);
        let mut region = Region::new(&map, StandIn::start_of(&map, &memory), Nanos(1));
        let look = Look { memory: None, symbols: &[], is_renamed: false };
        region.update(look, &|| Nanos(10), &mut { usize::MAX }, &mut Vec::new());
        let (since, copy) = &region.parts[&0];
        assert_eq!((*since, &copy.parts[0].bytes[..]), (Nanos(1), &[0x90; 64][..]));
    }

    #[test]
    fn code_that_came_or_went_is_known_between_two_readings_and_code_that_changed_is_not() {
        let page = |parts: [&[u8]; 3]| parts.map(|part| [part, &[0; 32][part.len()..]].concat()).concat();
        let (old, new) = (page([b"went", b"was here", b""]), page([b"", b"wax hire", b"came"]));
        let copy = between(&old, &Memory::of(new));
        assert_eq!(copy.parts[0].bytes, page([b"went", b"wax hire", b"came"]));
        assert_eq!(copy.unsettled.unwrap(), [34..35, 37..38].map(|at| FileOffset(at.start)..FileOffset(at.end)));
    }
}
