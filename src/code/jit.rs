//! What JIT compilers write about their code: jitdump files and `perf-PID.map`. Neither is trusted.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::stream::bytes::Fields;
use crate::stream::{Map, Memory, RuntimeCode, Symbol, printable};
use crate::units::{Address, FileOffset, Nanos, Pid, Tsc};

const MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
/// Of one record; a larger one ends the reading.
const MAX_RECORD: u32 = 64 << 20;
/// Of a whole file of either kind.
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
    /// Of the next record; zero until the header has been read.
    position: u64,
    uses_counter: bool,
    /// Where each load's record is, by its index, for a later move.
    loads: rustc_hash::FxHashMap<u64, u64>,
}

impl Jitdump {
    pub fn new(file: File, pid: Pid) -> Jitdump {
        Jitdump { file, pid, position: 0, uses_counter: false, loads: Default::default() }
    }

    /// The code of the records that have been completed since the last call.
    pub fn read(&mut self, nanos: impl Fn(JitTime) -> Nanos) -> Vec<RuntimeCode> {
        let mut found = Vec::new();
        if self.position == 0 && self.read_header().is_none() {
            return found;
        }
        while let Some((kind, time, body)) = self.record(self.position).filter(|_| self.position < MAX_FILE) {
            let since = nanos(if self.uses_counter {
                JitTime::Counter(Tsc::new(time))
            } else {
                JitTime::Monotonic(Nanos(time))
            });
            let code = self.code(kind, &body).filter(|(start, _)| !start.is_kernel());
            found.extend(code.map(|(start, memory)| RuntimeCode::of(since, self.pid, start, Map::JIT.into(), memory)));
            self.position += 16 + body.len() as u64;
        }
        found
    }

    /// Where reading has stopped, if that is before the end.
    pub fn unread_from(&self) -> Option<FileOffset> {
        (self.position < self.file.metadata().ok()?.len()).then_some(FileOffset(self.position))
    }

    fn read_header(&mut self) -> Option<()> {
        let mut header = [0; 40];
        self.file.read_exact_at(&mut header, 0).ok()?;
        let mut fields = Fields(&header);
        let (_magic, _version, size) = (fields.u32().filter(|&magic| magic == MAGIC)?, fields.u32()?, fields.u32()?);
        (self.position, self.uses_counter) = (size.max(40).into(), header[32] & 1 != 0);
        Some(())
    }

    /// Its kind, its time and its body.
    fn record(&self, position: u64) -> Option<(u32, u64, Vec<u8>)> {
        let mut header = [0; 16];
        self.file.read_exact_at(&mut header, position).ok()?;
        let mut fields = Fields(&header);
        let (kind, size, time) =
            (fields.u32()?, fields.u32().filter(|size| (16..MAX_RECORD).contains(size))?, fields.u64()?);
        let is_whole = position + u64::from(size) <= self.file.metadata().ok()?.len();
        let mut body = is_whole.then(|| vec![0; size as usize - 16])?;
        self.file.read_exact_at(&mut body, position + 16).ok().map(|()| (kind, time, body))
    }

    fn code(&mut self, kind: u32, body: &[u8]) -> Option<(Address, Memory)> {
        match kind {
            CODE_LOAD => {
                let (start, index, memory) = parse_load(body)?;
                self.loads.insert(index, self.position);
                Some((start, memory))
            }
            CODE_MOVE => {
                let mut fields = Fields(body.get(24..)?);
                let (start, _size, index) = (Address(fields.u64()?), fields.u64()?, fields.u64()?);
                Some((start, parse_load(&self.record(*self.loads.get(&index)?)?.2)?.2))
            }
            _ => None,
        }
    }
}

fn parse_load(body: &[u8]) -> Option<(Address, u64, Memory)> {
    let mut fields = Fields(body.get(16..)?);
    let (start, size, index) = (Address(fields.u64()?), fields.u64()?, fields.u64()?);
    let name = fields.text();
    let bytes = fields.0.get(name.len() + 1..)?.get(..usize::try_from(size).ok()?)?;
    Some((start, index, Memory::named(bytes.to_vec(), printable(name))))
}

/// The lines `START SIZE NAME`, with addresses as offsets, in order. Of those at one address the last counts.
pub fn parse_perf_map(text: &[u8]) -> Vec<Symbol> {
    let parse = |line: &[u8]| {
        let mut rest = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        let mut number = || {
            let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
            rest = after.trim_ascii_start();
            u64::from_str_radix(str::from_utf8(word).ok()?.trim_start_matches("0x"), 16).ok()
        };
        let (offset, size) = (FileOffset(number()?), number()?);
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
