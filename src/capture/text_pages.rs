//! Finds the pages of a mapped file that differ from the file, by what `/proc` shows of a process.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::changes::{INT3, differences};
use super::synthesize;
use crate::code::{Extent, Headers};
use crate::privilege::{ProcEntry, open_in_proc};
use crate::stream::{Map, Memory, Part};
use crate::units::{Address, FileOffset, Thread};
use crate::x86::{Mode, Reader};

pub const PAGE: u64 = 4096;

/// The bits of an entry of `/proc/PID/pagemap`.
const IS_PRESENT: u64 = 1 << 63;
const IS_SWAPPED: u64 = 1 << 62;
const IS_OF_FILE: u64 = 1 << 61;

/// A process as it is now.
pub struct Inspection {
    thread: Thread,
    /// All its mappings, in order of address.
    pub maps: Vec<Map>,
    pagemap: File,
    memory: Option<File>,
}

/// The pages of one mapping that may differ from its file.
#[derive(Default)]
pub struct Suspects {
    pub pages: Vec<Address>,
    /// The addresses that are executable now. Of all others nothing is known.
    pub seen: Vec<Range<Address>>,
    /// Whether some of them map something else than the file.
    pub is_replaced: bool,
    pub is_writable: bool,
}

impl Inspection {
    /// `None` if the thread has exited, or is not ours to inspect.
    pub fn of(thread: Thread) -> Option<Inspection> {
        let pagemap = open_in_proc(thread.tid, ProcEntry::Pagemap).ok()?;
        Some(Inspection { thread, maps: synthesize::maps(thread), pagemap, memory: None })
            .filter(|it| !it.maps.is_empty())
    }

    /// A private page stops being its file's when it is written to. `mremap` puts other pages there, and tells nobody.
    pub fn suspects(&self, map: &Map) -> Option<Suspects> {
        let end = map.start.plus(map.length);
        let later = &self.maps[self.maps.partition_point(|now| now.start.plus(now.length) <= map.start)..];
        let mut suspects = Suspects::default();
        for now in later.iter().take_while(|now| now.start < end).filter(|now| now.is_executable()) {
            let range = now.start.max(map.start)..now.start.plus(now.length).min(end);
            let pages = (range.start.0..range.end.0).step_by(PAGE as usize).map(Address);
            if now.is_file() && now.file_start() == map.file_start() {
                let mut entries = vec![0; ((range.end.0 - range.start.0) / PAGE * 8) as usize];
                self.pagemap.read_exact_at(&mut entries, range.start.0 / PAGE * 8).ok()?;
                let entries = entries.as_chunks().0.iter().map(|&entry| u64::from_le_bytes(entry));
                let is_written = |entry: u64| entry & (IS_PRESENT | IS_SWAPPED) != 0 && entry & IS_OF_FILE == 0;
                suspects.pages.extend(pages.zip(entries).filter(|&(_, entry)| is_written(entry)).map(|(page, _)| page));
            } else {
                suspects.is_replaced = true;
                suspects.pages.extend(pages);
            }
            suspects.is_writable |= now.is_writable();
            suspects.seen.push(range);
        }
        Some(suspects)
    }

    /// Those of `pages` whose code differs from `text`, which `map` has mapped.
    pub fn compare(&mut self, pages: &[Address], map: &Map, text: &Text) -> Option<Pages> {
        let memory = self.memory.take().or_else(|| open_in_proc(self.thread.tid, ProcEntry::Memory).ok())?;
        let memory = self.memory.insert(memory);
        let mut changed = Pages::default();
        for page in pages {
            let offset = FileOffset(page.0.wrapping_sub(map.file_start()));
            let (mut original, mut found) = (vec![0; PAGE as usize], vec![0; PAGE as usize]);
            text.file.read_at(&mut original, offset.0).ok()?;
            memory.read_exact_at(&mut found, page.0).ok()?;
            if found == original {
                continue;
            }
            for ((at, found), &original) in (offset.0..).zip(&mut found).zip(&original) {
                // The walker decodes through the breakpoints of uprobes and debuggers.
                let is_breakpoint = *found == INT3 && original != INT3 && text.starts_instruction(FileOffset(at));
                if is_breakpoint || !text.segments.iter().any(|each| at.wrapping_sub(each.offset.0) < each.size) {
                    *found = original;
                }
            }
            changed.0.extend((found != original).then_some((offset, Page { original, found })));
        }
        Some(changed)
    }
}

/// An ELF file, and where it has code.
#[derive(Debug)]
pub struct Text {
    file: File,
    segments: Vec<Extent>,
    mode: Mode,
}

impl Text {
    pub fn of(file: File) -> Option<Text> {
        let Headers { segments, mode, .. } = Headers::read(&file)?;
        Some(Text { file, segments, mode })
    }

    /// Disassembly that starts in the middle of an instruction falls into step within a few more.
    fn starts_instruction(&self, offset: FileOffset) -> bool {
        const RUN_UP: u64 = 256;
        let segment = self.segments.iter().find(|each| offset.0.wrapping_sub(each.offset.0) < each.size);
        let start = offset.0.saturating_sub(RUN_UP).max(segment.map_or(0, |segment| segment.offset.0));
        let mut bytes = [0; RUN_UP as usize + 16];
        let _ = self.file.read_at(&mut bytes, start);
        let mut at = start;
        while at < offset.0 {
            at += Reader::new(&bytes[(at - start) as usize..], self.mode).read().map_or(1, |insn| insn.length.into());
        }
        at == offset.0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Page {
    original: Vec<u8>,
    found: Vec<u8>,
}

/// The pages that differ from their file, by their offsets in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pages(BTreeMap<FileOffset, Page>);

impl Pages {
    /// Takes on those pages of `earlier` that are not `seen` now.
    pub fn complete(&mut self, earlier: &Pages, is_seen: impl Fn(FileOffset) -> bool) {
        self.0.extend(earlier.0.iter().filter(|(offset, _)| !is_seen(**offset)).map(|(&at, page)| (at, page.clone())));
    }

    /// The bytes that differ from `earlier`, in order.
    pub fn changes_since(&self, earlier: &Pages) -> Vec<Range<FileOffset>> {
        let all: BTreeMap<_, _> = earlier.0.iter().chain(&self.0).collect();
        let changes = |(&offset, Page { original, .. }): (&FileOffset, &Page)| {
            let [old, new] = [earlier, self].map(|pages| pages.0.get(&offset).map_or(original, |page| &page.found));
            differences(offset, old, new, |old, new| old != new)
        };
        all.into_iter().flat_map(changes).collect()
    }

    /// The bytes that differ from the file.
    pub fn edits(&self, unsettled: Vec<Range<FileOffset>>) -> Memory {
        let parts = self.0.iter().flat_map(|(&offset, Page { original, found })| {
            differences(offset, original, found, |old, new| old != new).into_iter().map(move |range| Part {
                offset: range.start,
                bytes: found[(range.start.0 - offset.0) as usize..(range.end.0 - offset.0) as usize].to_vec(),
                owner: None,
            })
        });
        Memory { parts: parts.collect(), unsettled: Some(unsettled), ..Memory::default() }
    }
}
