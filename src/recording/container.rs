//! Cuts perf.data into records, in any of its forms: a file, a pipe, compressed or not.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use zstd::stream::raw::{Decoder, Operation};

use super::format::*;
use super::header::{BadHeader, FileHeader};
use super::input::InputFile;
use super::ptscope_record::FORMAT_VERSION;
use crate::stream::bytes::Fields;
use crate::stream::wire::Header;
use crate::units::FileOffset;

/// How much compressed records may grow. Real side-band grows some tenfold.
const MAX_INFLATION: u64 = 1000;

/// Why reading stopped early.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("the file ends in the middle of the recording")]
    CutShort,
    #[error("a record of type {0} is damaged, and nothing after it can be read")]
    Malformed(u32),
    #[error("its compressed records unpack to over {MAX_INFLATION} times their size")]
    Inflated,
    #[error("it has format version {0}, and this ptscope reads up to {FORMAT_VERSION}; install a newer one")]
    NewerFormat(u32),
    #[error("the file could not be read to its end: {0}")]
    Io(io::Error),
}

impl From<io::Error> for Damage {
    fn from(error: io::Error) -> Damage {
        if error.kind() == io::ErrorKind::UnexpectedEof { Damage::CutShort } else { Damage::Io(error) }
    }
}

/// Unpacks compressed records. One zstd stream runs through them all, and a record within may straddle two of them.
struct Inflater {
    decoder: Decoder<'static>,
    /// The latest compressed record, and how much of it has been unpacked.
    packed: Vec<u8>,
    used: usize,
    /// What has been unpacked, and how much of that has been passed on as records.
    unpacked: Vec<u8>,
    taken: usize,
    /// How many more bytes may be unpacked.
    allowance: u64,
}

pub struct Container {
    pub header: FileHeader,
    input: BufReader<InputFile>,
    is_seekable: bool,
    pub position: u64,
    inflater: Option<Inflater>,
    /// The body of the latest record.
    pub body: Vec<u8>,
    /// Where that record began, or the compressed record that held it.
    pub offset: FileOffset,
}

impl Container {
    pub fn open(file: Arc<File>) -> Result<Container, BadHeader> {
        let mut file = InputFile::new(file);
        let mut start = [0; 16];
        if file.read_exact(&mut start).is_err() || !start.starts_with(MAGIC) {
            return Err(BadHeader::NotPerfData);
        }
        let is_pipe_form = Fields(&start[MAGIC.len()..]).u64() == Some(16);
        let mut header = FileHeader::default();
        header.data = 16..u64::MAX;
        if !is_pipe_form {
            // The file form has its features at the end, so it cannot be read from a pipe.
            if file.regular().is_none() {
                file = InputFile::new(spool(&start, file).map_err(|error| BadHeader::CannotCopy(error.kind()))?.into());
            }
            header = FileHeader::read(&file.file)?;
            file.seek(SeekFrom::Start(header.data.start)).map_err(|_| BadHeader::Damaged)?;
        }
        let input = BufReader::with_capacity(16 << 10, file);
        let position = header.data.start;
        Ok(Container {
            header,
            input,
            is_seekable: !is_pipe_form,
            position,
            inflater: None,
            body: Vec::new(),
            offset: FileOffset(0),
        })
    }

    /// `None` if it cannot be read again.
    pub fn file(&self) -> Option<Arc<File>> {
        self.input.get_ref().regular()
    }

    pub fn is_seekable(&self) -> bool {
        self.is_seekable
    }

    /// Reads a record into `body`. `None` at the end.
    pub fn next(&mut self) -> Result<Option<Header>, Damage> {
        if let Some(inflater) = &mut self.inflater
            && let Some(header) = inflater.next(&mut self.body)?
        {
            return Ok(Some(header));
        }
        if self.position >= self.header.data.end || self.input.fill_buf()?.is_empty() {
            return if self.header.is_cut_short { Err(Damage::CutShort) } else { Ok(None) };
        }
        let mut start = [0; Header::SIZE];
        self.input.read_exact(&mut start)?;
        let header = Header::read(&mut Fields(&start)).ok_or(Damage::CutShort)?;
        let malformed = || Damage::Malformed(header.kind);
        self.body.resize(header.body_size().ok_or_else(malformed)?, 0);
        self.input.read_exact(&mut self.body)?;
        self.offset = FileOffset(self.position);
        self.position += u64::from(header.size);
        self.absorb(header).ok_or_else(malformed)?;
        Ok(Some(header))
    }

    /// Acts on a record that describes the file itself. `None` if it is damaged and reading cannot go on without it.
    fn absorb(&mut self, header: Header) -> Option<()> {
        let mut fields = Fields(&self.body);
        match header.kind {
            RECORD_ATTR => {
                let size = (fields.u64()? >> 32) as usize;
                let (attr, ids) = self.body.split_at_checked(size)?;
                self.header.add_attr(attr, ids)?;
            }
            RECORD_FEATURE => {
                self.header.add_feature(fields.u64()? as u32, fields.0);
            }
            RECORD_BUILD_ID => {
                self.header.add_build_id(header, &self.body);
            }
            RECORD_ID_INDEX => {
                self.header.add_id_index(&self.body);
            }
            RECORD_TRACING_DATA => {
                let size = fields.u32()?;
                self.skip(size.into()).ok()?;
            }
            RECORD_COMPRESSED | RECORD_COMPRESSED_PADDED => {
                let size = if header.kind == RECORD_COMPRESSED { self.body.len() } else { fields.u64()? as usize };
                let inflater = match &mut self.inflater {
                    Some(inflater) => inflater,
                    None => self.inflater.insert(Inflater::new().ok()?),
                };
                inflater.feed(fields.take(size)?);
            }
            _ => {}
        }
        Some(())
    }

    /// The `size` bytes that follow the last record, or as many as there are.
    pub fn payload(&mut self, size: u64) -> io::Result<Vec<u8>> {
        let size = size.min(self.header.data.end.saturating_sub(self.position));
        let mut bytes = Vec::with_capacity(if self.is_seekable { size as usize } else { 0 });
        (&mut self.input).take(size).read_to_end(&mut bytes)?;
        self.position += bytes.len() as u64;
        Ok(bytes)
    }

    pub fn skip(&mut self, size: u64) -> io::Result<()> {
        let size = size.min(self.header.data.end.saturating_sub(self.position));
        self.position += size;
        if self.is_seekable {
            self.input.seek_relative(size as i64)
        } else {
            io::copy(&mut (&mut self.input).take(size), &mut io::sink()).map(drop)
        }
    }

    /// Reads bytes that were skipped earlier.
    pub fn read_back(&self, range: std::ops::Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.input.get_ref().file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    }
}

impl Inflater {
    fn new() -> io::Result<Inflater> {
        let decoder = Decoder::new()?;
        Ok(Inflater { decoder, packed: Vec::new(), used: 0, unpacked: Vec::new(), taken: 0, allowance: 1 << 20 })
    }

    fn feed(&mut self, packed: &[u8]) {
        self.packed = packed.to_vec();
        self.used = 0;
        self.allowance += MAX_INFLATION * packed.len() as u64;
    }

    /// Unpacks a record into `body`. `None` until more compressed records have come.
    fn next(&mut self, body: &mut Vec<u8>) -> Result<Option<Header>, Damage> {
        const STEP: usize = 1 << 17;
        loop {
            let mut fields = Fields(&self.unpacked[self.taken..]);
            if let Some(header) = Header::read(&mut fields)
                && let Some(bytes) = fields.take(header.body_size().ok_or(Damage::Malformed(header.kind))?)
            {
                bytes.clone_into(body);
                self.taken += usize::from(header.size);
                return Ok(Some(header));
            }
            self.unpacked.drain(..std::mem::take(&mut self.taken));
            let kept = self.unpacked.len();
            self.unpacked.resize(kept + STEP, 0);
            let status = self.decoder.run_on_buffers(&self.packed[self.used..], &mut self.unpacked[kept..]);
            let status = status.map_err(|_| Damage::Malformed(RECORD_COMPRESSED))?;
            self.unpacked.truncate(kept + status.bytes_written);
            self.used += status.bytes_read;
            self.allowance = self.allowance.checked_sub(status.bytes_written as u64).ok_or(Damage::Inflated)?;
            if status.bytes_read + status.bytes_written == 0 {
                return Ok(None);
            }
        }
    }
}

/// Copies a pipe, of which `start` has been read already, to a temporary file.
fn spool(start: &[u8], mut rest: InputFile) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(start)?;
    io::copy(&mut rest, &mut file).map(|_| file)
}
