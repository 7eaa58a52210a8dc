//! The file of code that was captured after it may have run. A reader takes it in first, and applies each entry at its time.

use std::collections::VecDeque;
use std::io::Read;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::code::open_regular;
use crate::stream::bytes::{Fields, Put};
use crate::stream::{BuildId, Code, Content, Memory, RuntimeCode, printable_path};
use crate::units::{Address, Nanos, Pid};

/// Each entry is this, as JSON, and then the bytes of each part. Each of those starts with its length.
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

pub fn encode(runtime_code: &RuntimeCode, written: &mut FxHashSet<BuildId>) -> Vec<u8> {
    let memory = match &runtime_code.code {
        Some(Code { id, content: Content::Memory(memory), .. }) if written.insert(*id) => Some(Memory::clone(memory)),
        _ => None,
    };
    let &RuntimeCode { since, pid, start, length, .. } = runtime_code;
    let heading = Heading {
        since,
        pid,
        start,
        length,
        path: printable_path(&runtime_code.path),
        id: runtime_code.code.as_ref().map(|code| code.id),
        memory,
    };
    let (json, mut out) = (serde_json::to_vec(&heading).expect("it is plain data"), Vec::new());
    let parts = heading.memory.iter().flat_map(|memory| &memory.parts).map(|part| &part.bytes);
    [&json].into_iter().chain(parts).for_each(|bytes| _ = out.u64(bytes.len() as u64).put(bytes));
    out
}

/// In order of time, up to any damage. Of those for one place and time, the last counts.
pub fn read(path: &Path) -> VecDeque<RuntimeCode> {
    let mut bytes = Vec::new();
    open_regular(path).ok().and_then(|mut file| file.read_to_end(&mut bytes).ok());
    let (mut fields, mut codes) = (Fields(&bytes), FxHashMap::<BuildId, Code>::default());
    let mut field = || fields.u64().and_then(|length| fields.take(length.try_into().ok()?));
    let entries = std::iter::from_fn(|| {
        let Heading { since, pid, start, length, path, id, memory } = serde_json::from_slice(field()?).ok()?;
        if let Some((id, mut memory)) = id.zip(memory) {
            memory.parts.iter_mut().try_for_each(|part| field().map(|bytes| part.bytes = bytes.to_vec()))?;
            memory.parts.retain(|part| part.offset.0 <= u32::MAX.into());
            codes.insert(id, Code { id, path: Path::new(&path).into(), content: Content::Memory(memory.into()) });
        }
        Some(RuntimeCode {
            since,
            pid,
            start,
            length,
            path: path.into(),
            code: id.and_then(|id| codes.get(&id).cloned()),
        })
    });
    let (mut all, mut seen): (Vec<RuntimeCode>, _) = (entries.collect(), FxHashSet::default());
    all.reverse();
    all.retain(|runtime_code| {
        seen.insert((runtime_code.since, runtime_code.pid, runtime_code.start, runtime_code.length))
    });
    all.reverse();
    all.sort_by_key(|runtime_code| runtime_code.since);
    all.into()
}
