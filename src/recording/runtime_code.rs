//! The file `late-code`, which holds the code that was made or loaded while tracing: JIT code, modules and BPF.
//!
//! A reader reads the whole file first, and applies each entry at its time.

use std::collections::VecDeque;
use std::io::Read;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::format::RUNTIME_CODE_FILE;
use crate::code::open_regular;
use crate::stream::bytes::{Fields, Put};
use crate::stream::{BuildId, Cause, Code, Content, Gap, Memory, RuntimeCode, Unavailable, printable_path};
use crate::units::{Address, Nanos, Pid};

/// An entry is this heading as JSON, and then the bytes of each part of `memory`. A length precedes each of them.
#[derive(Serialize, Deserialize)]
struct Heading {
    since: Nanos,
    pid: Pid,
    start: Address,
    length: u64,
    path: String,
    id: Option<BuildId>,
    /// Left out if an earlier entry has the same id.
    memory: Option<Memory>,
}

/// `written` holds the ids of the code that the file has so far.
pub fn encode(runtime_code: &RuntimeCode, written: &mut FxHashSet<BuildId>) -> Vec<u8> {
    let memory = match &runtime_code.code {
        Some(Code { id, content: Content::Memory(memory), .. }) if written.insert(*id) => Some(Memory::clone(memory)),
        _ => None,
    };
    let &RuntimeCode { since, pid, start, length, .. } = runtime_code;
    let path = printable_path(&runtime_code.path);
    let heading =
        Heading { since, pid, start, length, path, id: runtime_code.code.as_ref().map(|code| code.id), memory };
    let json = serde_json::to_vec(&heading).expect("it is plain data");
    let parts = heading.memory.iter().flat_map(|memory| &memory.parts).map(|part| &part.bytes);
    let mut out = Vec::new();
    for field in [&json].into_iter().chain(parts) {
        out.u64(field.len() as u64).put(field);
    }
    out
}

/// Reads what [`encode`] has written. `codes` holds those of the earlier entries. `None` if it is damaged.
pub fn decode(bytes: &[u8], codes: &mut FxHashMap<BuildId, Code>) -> Option<Vec<RuntimeCode>> {
    let mut parser = Parser { fields: Fields(bytes), codes, entries: Vec::new() };
    parser.parse_all().map(|()| parser.entries)
}

/// What a reader has found in the file.
#[derive(Debug, Default)]
pub struct RuntimeCodeFile {
    /// In order of time. Of several entries for one place and time, only the last is kept.
    pub entries: VecDeque<RuntimeCode>,
    /// Why reading stopped, unless it came to the end of the file at the end of an entry.
    pub damage: Option<Gap>,
    /// The file's size; `None` if it is damaged.
    intact_size: Option<u64>,
}

impl RuntimeCodeFile {
    pub fn read(directory: &Path) -> RuntimeCodeFile {
        let mut bytes = Vec::new();
        let read =
            open_regular(&directory.join(RUNTIME_CODE_FILE)).and_then(|mut file| Ok(file.read_to_end(&mut bytes)?));
        let mut parser = Parser { fields: Fields(&bytes), codes: &mut FxHashMap::default(), entries: Vec::new() };
        let damage = match read {
            // Most recordings have no such code.
            Err(Unavailable::NotFound) => None,
            Err(why) => Some(Gap { remedy: why.remedy().into(), ..gap(&why.to_string()) }),
            Ok(_) if parser.parse_all().is_some() => None,
            Ok(_) => Some(gap("is damaged or cut short")),
        };
        let mut entries = parser.entries;
        let mut seen = FxHashSet::default();
        entries.reverse();
        entries.retain(|entry| seen.insert((entry.since, entry.pid, entry.start, entry.length)));
        entries.reverse();
        entries.sort_by_key(|entry| entry.since);
        RuntimeCodeFile { entries: entries.into(), intact_size: damage.is_none().then_some(bytes.len() as u64), damage }
    }

    /// Compares the file with the `size` that the recorder wrote.
    /// Only this shows a cut between two entries, or that the file is gone.
    pub fn check_size(&self, size: u64) -> Option<Gap> {
        let found = self.intact_size.filter(|&found| found < size)?;
        Some(gap(&format!("has {found} of its {size} bytes")))
    }
}

/// The gap has no time, because entries are not written in the order in which they apply.
fn gap(problem: &str) -> Gap {
    let detail = format!(
        "the recording's `{RUNTIME_CODE_FILE}` {problem}, so JIT, module or BPF code is missing, and older code at its addresses may be taken for it"
    );
    Gap::new(
        Cause::Corrupt,
        detail,
        "if the recording was copied, compare it with the original; otherwise record again",
    )
}

struct Parser<'a> {
    fields: Fields<'a>,
    codes: &'a mut FxHashMap<BuildId, Code>,
    entries: Vec<RuntimeCode>,
}

impl<'a> Parser<'a> {
    /// `None` if it meets damage.
    fn parse_all(&mut self) -> Option<()> {
        while !self.fields.0.is_empty() {
            let Heading { since, pid, start, length, path, id, memory } = serde_json::from_slice(self.field()?).ok()?;
            let code = id.and_then(|id| self.code(id, &path, memory));
            let is_damaged = id.is_some() && code.is_none();
            // Even without its bytes, an entry says that the older code at its place has gone.
            self.entries.push(RuntimeCode { since, pid, start, length, path: path.into(), code });
            if is_damaged {
                return None;
            }
        }
        Some(())
    }

    fn field(&mut self) -> Option<&'a [u8]> {
        let length = self.fields.u64()?;
        self.fields.take(length.try_into().ok()?)
    }

    fn code(&mut self, id: BuildId, path: &str, memory: Option<Memory>) -> Option<Code> {
        if let Some(mut memory) = memory {
            for part in &mut memory.parts {
                part.bytes = self.field()?.to_vec();
            }
            memory.parts.retain(|part| part.offset.0 <= u32::MAX.into());
            self.codes.insert(id, Code { id, path: Path::new(path).into(), content: Content::Memory(memory.into()) });
        }
        self.codes.get(&id).cloned()
    }
}
