//! What JIT compilers write about their code: jitdump files and `perf-PID.map`. Neither is trusted.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::script;
use crate::stream::bytes::Fields;
use crate::stream::{LinesOfFile, Map, Memory, RuntimeCode, Symbol, printable};
use crate::units::{Address, FileOffset, Nanos, Pid, Tsc};

const MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const DEBUG_INFO: u32 = 2;
/// V8 moves the addresses of its lines on by this much, to where `perf inject` puts the code in its ELF files.
const V8_LINE_SHIFT: u64 = 0x40;
const FILE_HEADER_SIZE: usize = 40;
const RECORD_HEADER_SIZE: u32 = 16;
/// A record of this size or more ends the reading.
const MAX_RECORD: u32 = 64 << 20;
/// No more than this is read of a jitdump or a perf map.
pub const MAX_FILE: u64 = 1 << 30;

/// When a JIT compiler says that it did something.
#[derive(Clone, Copy, Debug)]
pub enum JitTime {
    Monotonic(Nanos),
    Counter(Option<Tsc>),
}

/// A jitdump file, which may still be growing.
#[derive(Debug)]
pub struct Jitdump {
    file: File,
    pid: Pid,
    /// The offset of the next record; zero until the header has been read.
    position: u64,
    /// Whether the records' times are from the TSC.
    uses_counter: bool,
    /// The offset of the record with the lines of the next load.
    next_lines: Option<u64>,
    /// The offsets of each load record and its lines by its code index, since a move record repeats neither.
    loads: rustc_hash::FxHashMap<u64, (u64, Option<u64>)>,
}

struct JitRecord {
    kind: u32,
    time: u64,
    body: Vec<u8>,
}

/// What a `JIT_CODE_LOAD` record says.
struct Load {
    start: Address,
    index: u64,
    memory: Memory,
}

impl Jitdump {
    pub fn new(file: File, pid: Pid) -> Jitdump {
        Jitdump { file, pid, position: 0, uses_counter: false, next_lines: None, loads: Default::default() }
    }

    /// The code of the records that have been completed since the last call.
    pub fn read(&mut self, nanos: impl Fn(JitTime) -> Nanos) -> Vec<RuntimeCode> {
        let mut found = Vec::new();
        if self.position == 0 && self.read_header().is_none() {
            return found;
        }
        while let Some(JitRecord { kind, time, body }) = self.record(self.position).filter(|_| self.position < MAX_FILE)
        {
            let since = nanos(if self.uses_counter {
                JitTime::Counter(Tsc::new(time))
            } else {
                JitTime::Monotonic(Nanos(time))
            });
            let code = self.code(kind, &body).filter(|(start, _)| !start.is_kernel());
            found.extend(code.map(|(start, memory)| RuntimeCode::of(since, self.pid, start, Map::JIT.into(), memory)));
            self.position += u64::from(RECORD_HEADER_SIZE) + body.len() as u64;
        }
        found
    }

    /// Where reading has stopped, if that is before the end.
    pub fn unread_from(&self) -> Option<FileOffset> {
        (self.position < self.file.metadata().ok()?.len()).then_some(FileOffset(self.position))
    }

    fn read_header(&mut self) -> Option<()> {
        let mut header = [0; FILE_HEADER_SIZE];
        self.file.read_exact_at(&mut header, 0).ok()?;
        let mut fields = Fields(&header);
        if fields.u32()? != MAGIC {
            return None;
        }
        let _version = fields.u32()?;
        self.position = fields.u32()?.max(FILE_HEADER_SIZE as u32).into();
        // The lowest of the flags is `JITDUMP_FLAGS_ARCH_TIMESTAMP`.
        self.uses_counter = header[32] & 1 != 0;
        Some(())
    }

    /// `None` unless a whole record of a sane size is at `position`.
    fn record(&self, position: u64) -> Option<JitRecord> {
        let mut header = [0; RECORD_HEADER_SIZE as usize];
        self.file.read_exact_at(&mut header, position).ok()?;
        let mut fields = Fields(&header);
        let kind = fields.u32()?;
        let size = fields.u32().filter(|size| (RECORD_HEADER_SIZE..MAX_RECORD).contains(size))?;
        let time = fields.u64()?;
        if position + u64::from(size) > self.file.metadata().ok()?.len() {
            return None;
        }
        let mut body = vec![0; (size - RECORD_HEADER_SIZE) as usize];
        self.file.read_exact_at(&mut body, position + u64::from(RECORD_HEADER_SIZE)).ok()?;
        Some(JitRecord { kind, time, body })
    }

    /// The code that a record loads or moves, and its new address.
    fn code(&mut self, kind: u32, body: &[u8]) -> Option<(Address, Memory)> {
        match kind {
            DEBUG_INFO => {
                self.next_lines = Some(self.position);
                None
            }
            CODE_LOAD => {
                let (load, lines) = (parse_load(body)?, self.next_lines.take());
                self.loads.insert(load.index, (self.position, lines));
                Some((load.start, self.with_lines(load, lines)))
            }
            CODE_MOVE => {
                // The pid, the tid, the vma and the old address come first.
                let mut fields = Fields(body.get(24..)?);
                let start = Address(fields.u64()?);
                let _size = fields.u64()?;
                let index = fields.u64()?;
                let &(load, lines) = self.loads.get(&index)?;
                Some((start, self.with_lines(parse_load(&self.record(load)?.body)?, lines)))
            }
            _ => None,
        }
    }

    /// Only V8's functions get their `lines`. Other compilers may or may not move the addresses, and do not say.
    fn with_lines(&self, Load { start, memory, .. }: Load, lines: Option<u64>) -> Memory {
        let file = memory.symbols.first().and_then(|symbol| script::file_of_v8(&symbol.name));
        let parse = |(file, position): (String, u64)| parse_lines(&self.record(position)?.body, start, &file);
        Memory { lines: file.zip(lines).and_then(parse).unwrap_or_default(), ..memory }
    }
}

/// What a `JIT_CODE_DEBUG_INFO` record says of the code at `start`, which is in `own_file`. `None` if it is damaged, or is about other code.
fn parse_lines(body: &[u8], start: Address, own_file: &str) -> Option<Vec<LinesOfFile>> {
    let mut fields = Fields(body);
    let (address, count) = (fields.u64()?, fields.u64()?);
    let mut entries = Vec::new();
    for _ in 0..if address == start.0 { count } else { 0 } {
        let offset = FileOffset(fields.u64()?.checked_sub(address)?.checked_sub(V8_LINE_SHIFT)?);
        let (line, _column, file) = (fields.u32()?, fields.u32()?, fields.text());
        fields.take(file.len() + 1)?;
        entries.push((offset, line, file));
    }
    entries.sort_by_key(|&(offset, ..)| offset);
    // V8 can write stray bytes for a file's name. The first line is still in the function's own file, and line 0 is none.
    let of_file = |same: &[(FileOffset, u32, &[u8])]| {
        let name = printable(same[0].2);
        let file = if same[0].2 == entries[0].2 { own_file.to_owned() } else { name };
        let is_known = file == own_file || (script::is_place(&file) && !file.contains('\\'));
        LinesOfFile {
            file,
            lines: same.iter().map(|&(offset, line, _)| (offset, if is_known { line } else { 0 })).collect(),
        }
    };
    Some(entries.chunk_by(|a, b| a.2 == b.2).map(of_file).collect())
}

fn parse_load(body: &[u8]) -> Option<Load> {
    // The pid, the tid and the vma come first.
    let mut fields = Fields(body.get(16..)?);
    let start = Address(fields.u64()?);
    let size = usize::try_from(fields.u64()?).ok()?;
    let index = fields.u64()?;
    let name = fields.text();
    let bytes = fields.0.get(name.len() + 1..)?.get(..size)?;
    Some(Load { start, index, memory: Memory::named(bytes.to_vec(), printable(name)) })
}

/// Parses lines of `START SIZE NAME` into symbols whose offsets are addresses, in ascending order. If several lines
/// have one address, the last counts.
pub fn parse_perf_map(text: &[u8]) -> Vec<Symbol> {
    let parse = |line: &[u8]| {
        let mut rest = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        let mut number = || {
            let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
            rest = after.trim_ascii_start();
            u64::from_str_radix(str::from_utf8(word).ok()?.trim_start_matches("0x"), 16).ok()
        };
        let offset = FileOffset(number()?);
        let size = number()?;
        Some(Symbol { offset, size, name: printable(rest) })
    };
    let mut symbols: Vec<Symbol> = text.rsplit(|&byte| byte == b'\n' || byte == b'\r').filter_map(parse).collect();
    symbols.sort_by_key(|symbol| symbol.offset);
    symbols.dedup_by_key(|symbol| symbol.offset);
    symbols
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_perf_map_is_read_however_its_lines_end_and_bad_ones_are_passed_over() {
        let text = b"\xef\xbb\xbf2000 10 old\r\n\nrubbish\n0x1000\t0x8  JS:*hot a.js:1 \n2000 20 new\x1b\r3000 1";
        let found: Vec<_> =
            parse_perf_map(text).into_iter().map(|symbol| (symbol.offset.0, symbol.size, symbol.name)).collect();
        assert_eq!(found, [(0x1000, 8, "JS:*hot a.js:1".into()), (0x2000, 0x20, r"new\u{1b}".into())]);
    }
}
