//! Where an index finds the trace of its pieces.

use std::fs::File;
use std::io;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tempfile::SpooledTempFile;

use crate::flow::{Piece, PieceNumber};

/// So much of a pipe's trace is kept in memory. More goes into a temporary file.
const MAX_COPY_IN_MEMORY: usize = 64 << 20;

/// The trace of the pieces: in the stream's file if that can be read again, or else in a copy.
pub(super) struct Traces {
    file: Option<Arc<File>>,
    copy: Mutex<SpooledTempFile>,
    copied: FxHashMap<usize, io::Result<Range<u64>>>,
}

impl Traces {
    pub(super) fn new(file: Option<Arc<File>>) -> Traces {
        Traces { file, copy: SpooledTempFile::new(MAX_COPY_IN_MEMORY).into(), copied: FxHashMap::default() }
    }

    pub(super) fn keep(&mut self, piece: &Piece, is_in_file: bool) {
        if self.file.is_none() || !is_in_file {
            let copy = self.copy.get_mut().expect("nothing panics while it holds the lock");
            let start = copy.seek(SeekFrom::End(0));
            let range =
                start.and_then(|start| copy.write_all(&piece.bytes).map(|()| start..start + piece.bytes.len() as u64));
            self.copied.insert(piece.number.0, range);
        }
    }

    pub(super) fn read(&self, piece: PieceNumber, in_file: &[Range<u64>]) -> io::Result<Vec<u8>> {
        let length = |range: &Range<u64>| (range.end - range.start) as usize;
        if let Some(range) = self.copied.get(&piece.0) {
            let range = range.as_ref().map_err(io::Error::kind)?;
            let mut copy = self.copy.lock().expect("nothing panics while it holds the lock");
            let mut bytes = vec![0; length(range)];
            copy.seek(SeekFrom::Start(range.start))?;
            return copy.read_exact(&mut bytes).map(|()| bytes);
        }
        let file = self.file.as_ref().expect("without a file, each piece is copied");
        let mut bytes = vec![0; in_file.iter().map(length).sum()];
        let mut at = 0;
        for range in in_file {
            file.read_exact_at(&mut bytes[at..at + length(range)], range.start)?;
            at += length(range);
        }
        Ok(bytes)
    }
}
