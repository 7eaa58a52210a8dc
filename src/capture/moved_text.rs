//! Recognises a file's text that has been moved to other memory at the same addresses, as loaders of huge pages do.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::files::MappedFiles;
use super::synthesize;
use crate::code::{Extent, Headers};
use crate::privilege::{ProcEntry, open_in_proc};
use crate::stream::Map;
use crate::units::{Address, FileOffset};

const PAGE_SIZE: u64 = 4096;
/// So many mappings of files on each side are tried. The file's other segments are still mapped there.
const NEIGHBOURS: usize = 3;

/// The mapping of a file that `map` has taken the place of, if the bytes are the same.
pub fn original(map: &Map, files: &mut MappedFiles) -> Option<Map> {
    if map.is_jitdump() {
        return None;
    }
    let memory = open_in_proc(map.thread.tid, ProcEntry::Memory).ok()?;
    let mut all = synthesize::maps(map.thread);
    all.retain(|other| other.is_file() && other.start != map.start);
    let (below, above) = all.split_at(all.partition_point(|other| other.start < map.start));
    below.iter().rev().take(NEIGHBOURS).chain(above.iter().take(NEIGHBOURS)).find_map(|neighbour| {
        let file = files.peek(neighbour)?.opened.file;
        let headers = Headers::read(&file)?;
        let moved = headers.segments.iter().find_map(|&segment| {
            let mut starts = starts_of(segment, &headers, neighbour).into_iter();
            starts.find_map(|start| same_part(map, &memory, segment, start, &file))
        })?;
        let mut original = Map { path: neighbour.path.clone(), ..moved };
        original.set_code(Ok(files.code(neighbour).ok()?));
        Some(original)
    })
}

/// Where `segment` may have been loaded: where its header says, as far from `neighbour` as it is in the file, or as far
/// as the headers say if `neighbour` is the first segment.
fn starts_of(segment: Extent, headers: &Headers, neighbour: &Map) -> [Address; 3] {
    let first = headers.lowest.0 / PAGE_SIZE * PAGE_SIZE;
    [
        Address(segment.address.0),
        neighbour.start.plus(segment.offset.0.wrapping_sub(neighbour.offset.0)),
        neighbour.start.plus(segment.address.0.wrapping_sub(first)),
    ]
}

/// The pages of `map` that hold `segment` of `file` if that starts at `start`, with their offset in the file.
fn same_part(map: &Map, memory: &File, segment: Extent, start: Address, file: &File) -> Option<Map> {
    let from = map.start.0.max(start.0);
    let to = map.start.plus(map.length).0.min(start.0.checked_add(segment.size)?);
    let size = to.checked_sub(from).filter(|&size| size != 0)?;
    let offset = FileOffset(segment.offset.0.checked_add(from - start.0)?);
    let expected = Extent { offset, size, ..segment }.read(file)?;
    let mut found = vec![0; expected.len()];
    memory.read_exact_at(&mut found, from).ok().filter(|()| found == expected)?;
    let padding = from % PAGE_SIZE;
    Some(Map {
        start: Address(from - padding),
        length: (size + padding).next_multiple_of(PAGE_SIZE),
        offset: FileOffset(offset.0.checked_sub(padding)?),
        ..map.clone()
    })
}
