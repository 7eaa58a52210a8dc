//! Reads a bare trace, with code that the user supplies, as a stream.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::code::{Extent, Headers, find_debug_file, identify, open_regular};
use crate::pt::sync::{PsbPlus, find_psb};
use crate::stream::{Cause, Chunk, Code, Gap, Joint, Map, Memory, Record, Ring, Sideband, SidebandKind, Unavailable};
use crate::units::{Address, FileOffset, ObjectAddress, Thread, TraceOffset};

const CHUNK_SIZE: u64 = 1 << 20;

/// Code that a raw trace ran.
#[derive(Clone, Debug)]
pub enum Supplied {
    /// A range of any file.
    Map { path: PathBuf, offset: FileOffset, size: u64, start: Address },
    /// An ELF file's executable segments, moved so that its first segment of any kind lies at `base`.
    Elf { path: PathBuf, base: Option<Address> },
}

impl Supplied {
    fn records(&self) -> Result<Vec<Record>> {
        let (Supplied::Map { path, .. } | Supplied::Elf { path, .. }) = self;
        let name = path.display();
        let file = open_regular(path).map_err(|why| match why {
            Unavailable::NotFound => anyhow!("{name} is not a file that can be read; check its name"),
            _ => anyhow!("{name} {why}; {}", why.remedy()),
        })?;
        let headers = Headers::read(&file);
        let (mut extents, mut is_elf) = (Vec::new(), true);
        match *self {
            Supplied::Elf { base, .. } => {
                let headers = headers.with_context(|| format!("{name} is not an ELF file; map its code with --map"))?;
                ensure!(!headers.segments.is_empty(), "{name} has no executable segment; map its code with --map");
                let shift = base.map_or(0, |base| base.0.wrapping_sub(headers.lowest.0));
                let moved = |extent: &Extent| Extent {
                    address: ObjectAddress(extent.address.0.wrapping_add(shift)),
                    ..*extent
                };
                extents.extend(headers.segments.iter().map(moved));
            }
            Supplied::Map { offset, size, start, .. } => {
                let left = file.metadata()?.len().checked_sub(offset.0).filter(|&left| left != 0);
                let size = size.min(left.with_context(|| {
                    format!("{name} ends before offset {offset}; check --map FILE:OFFSET:SIZE:VADDR")
                })?);
                let overlaps = |code: &Extent| {
                    code.offset.0 < offset.0 + size && offset.0 < code.offset.0.saturating_add(code.size)
                };
                is_elf = headers.is_some_and(|headers| headers.segments.iter().any(overlaps));
                extents.push(Extent { offset, address: ObjectAddress(start.0), size });
            }
        }
        let code = match identify(&file).ok().filter(|_| is_elf) {
            Some(id) => {
                let debug = find_debug_file(&file, &std::path::absolute(path)?, &["/".into()]);
                let debug = debug.map_err(|why| anyhow!("the debug file of {name} {why}; {}", why.remedy()))?;
                Code::of_elf(id, path, file.into(), debug.map(|debug| debug.file.into()))
            }
            None => {
                let bytes = extents[0].read(&file).with_context(|| format!("cannot read {name}"))?;
                extents[0].offset = FileOffset(0);
                Code::of_memory(path.clone(), Memory::of(bytes))
            }
        };
        let map = |extent: &Extent| Map {
            offset: extent.offset,
            ..Map::of(&code, Thread::UNKNOWN, Address(extent.address.0), extent.size)
        };
        let record = |map: Map| Record::Sideband(Sideband::existing(Thread::UNKNOWN, SidebandKind::Map(map.into())));
        Ok(extents.iter().map(map).map(record).collect())
    }
}

/// The trace from its first PSB on, since a ring starts anywhere.
pub fn read(path: &Path, file: File, code: &[Supplied]) -> Result<impl Iterator<Item = Record> + Send + use<>> {
    let mut records: Vec<Record> = code.iter().map(Supplied::records).collect::<Result<Vec<_>>>()?.concat();
    records.push(Record::Sideband(Sideband::existing(Thread::UNKNOWN, SidebandKind::TraceStart(Thread::UNKNOWN))));
    let (mut input, mut bytes, mut offset) = (BufReader::new(file), Vec::new(), 0);
    loop {
        let read = (&mut input)
            .take(CHUNK_SIZE)
            .read_to_end(&mut bytes)
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(!bytes.starts_with(super::format::MAGIC), "{} is a perf.data file; name it with -i", path.display());
        let start = find_psb(&bytes);
        offset += bytes.drain(..start.unwrap_or(bytes.len().saturating_sub(16))).len() as u64;
        match (start, read) {
            (Some(_), _) => break,
            (None, 0) => bail!(
                "{} holds no PSB packet to start from, so it is no Intel PT trace or too short a one",
                path.display()
            ),
            (None, _) => {}
        }
    }
    let mut failure = None;
    let chunks = std::iter::from_fn(move || {
        if bytes.is_empty() {
            return failure.take().map(|gap| [Record::Gap(gap), Record::Round]);
        }
        let read =
            (&mut input).take(CHUNK_SIZE).read_to_end(&mut bytes).and_then(|_| input.fill_buf().map(<[u8]>::is_empty));
        failure = read.as_ref().err().map(|error| {
            Gap::new(Cause::Corrupt, format!("the trace could not be read to its end: {error}"), "copy it again")
        });
        // Elsewhere a cut could part a branch from its target.
        let cut = PsbPlus::backwards(&bytes)
            .next()
            .map(|psb| psb.start)
            .filter(|&start| start != 0 && matches!(read, Ok(false)));
        let length = cut.unwrap_or(if matches!(read, Ok(false)) { bytes.len() - 1 } else { bytes.len() });
        let (ring, bytes) = (Ring::Thread(Thread::UNKNOWN.tid), bytes.drain(..length).collect());
        let chunk = Chunk { ring, offset: TraceOffset(offset), reference: None, bytes, joint: Joint::Continues };
        offset += length as u64;
        Some([Record::Trace(chunk), Record::Round])
    });
    Ok(records.into_iter().chain(chunks.flatten()))
}
