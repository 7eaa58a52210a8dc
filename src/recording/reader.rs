//! Reads a recording, or any perf.data file with Intel PT, as a stream.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::facts::{BadFact, FORMAT_VERSION, Fact};
use super::finder::Finder;
use super::format::*;
use super::header::FileHeader;
use crate::pt::config::Config;
use crate::stream::bytes::Fields;
use crate::stream::{Cause, Chunk, Coverage, Event, Gap, Record, Ring, Setup, Source, printable, wire};
use crate::units::{Cpu, Nanos, Tid, TraceOffset, Tsc};

/// Why reading stopped early.
#[derive(Debug, thiserror::Error)]
enum Damage {
    #[error("the file ends in the middle of the recording")]
    CutShort,
    #[error("a record of type {0} is damaged, and nothing after it can be read")]
    Malformed(u32),
    #[error("the file is compressed; record it without `perf record -z`")]
    Compressed,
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

/// The records of a file. Damage ends them with a gap, so everything before it can be used.
#[derive(Debug)]
pub struct Reader {
    header: FileHeader,
    input: Take<BufReader<File>>,
    finder: Finder,
    body: Vec<u8>,
    ready: VecDeque<Record>,
    info: Option<TraceInfo>,
    origin: Option<(Source, String)>,
    /// `None` until the setup is known.
    coverage: Option<Coverage>,
    /// Whether the recorder stored the gaps that follow from the side-band, with more evidence than we have.
    has_gaps: bool,
    is_done: bool,
}

impl Reader {
    /// Code is looked for in the recording, then in `caches` and perf's own cache, then where it was mapped from.
    pub fn open(path: &Path, caches: &[PathBuf]) -> Result<(Setup, Reader)> {
        let name = path.display();
        let file_path = if path.is_dir() { path.join(DATA_FILE) } else { path.to_owned() };
        let mut file = open_file(path, &file_path)?;
        let mut header = FileHeader::read(&file).map_err(|error| anyhow!("{name} {error}"))?;
        file.seek(SeekFrom::Start(header.data.start)).with_context(|| format!("cannot read {name}"))?;

        let own_cache = file_path.with_file_name(CODE_DIR);
        let perfs_cache = std::env::home_dir().map(|home| home.join(".debug"));
        let caches = [own_cache].into_iter().chain(caches.iter().cloned()).chain(perfs_cache).collect();
        let mut reader = Reader {
            input: BufReader::with_capacity(1 << 16, file).take(header.data.end - header.data.start),
            finder: Finder::new(caches, std::mem::take(&mut header.build_ids)),
            header,
            body: Vec::new(),
            ready: VecDeque::new(),
            info: None,
            origin: None,
            coverage: None,
            has_gaps: false,
            is_done: false,
        };
        let setup = reader.read_setup().map_err(|error| anyhow!("cannot decode {name}: {error}"))?;
        reader.coverage = Some(Coverage::new(setup.clone()));
        Ok((setup, reader))
    }

    fn read_setup(&mut self) -> Result<Setup> {
        // It comes before the first round ends, if at all.
        while self.info.is_none() && !matches!(self.ready.back(), Some(Record::Round)) && self.read_record()? {}
        let attr = self.info.and_then(|info| self.header.attrs.iter().find(|attr| attr.kind == info.pmu_type));
        let (Some(info), Some(attr)) = (self.info, attr) else {
            bail!("it holds no Intel PT trace; make one with `ptscope record` or `perf record -e intel_pt//u`");
        };
        self.has_gaps = self.origin.is_some();
        let command_line = || printable(&self.header.command_line.join(&b' '));
        let (source, target) = self.origin.take().unwrap_or_else(|| (Source::Hardware, command_line()));
        let TraceInfo { pmu_type, conversion, switches, per_cpu, rates } = info;
        let (config, cpu_id, target) = (Config(attr.config), self.header.cpu_id.clone(), printable(target.as_bytes()));
        Ok(Setup { source, pmu_type, config, conversion, rates, switches, per_cpu, cpu_id, target })
    }

    /// False at the end of the file.
    fn read_record(&mut self) -> Result<bool, Damage> {
        if self.input.limit() == 0 {
            return if self.header.is_cut_short { Err(Damage::CutShort) } else { Ok(false) };
        }
        let mut start = [0; wire::Header::SIZE];
        self.input.read_exact(&mut start)?;
        let header = wire::Header::read(&mut Fields(&start)).ok_or(Damage::CutShort)?;
        let malformed = || Damage::Malformed(header.kind);
        self.body.resize(header.body_size().ok_or_else(malformed)?, 0);
        self.input.read_exact(&mut self.body)?;

        match header.kind {
            kind if kind < FIRST_USER_RECORD => {
                let side = wire::decode(header, &self.body, self.header.layout(&self.body)).map_err(|_| malformed())?;
                let Some(mut side) = side else { return Ok(true) };
                if let Event::Map(map) = &mut side.event {
                    self.ready.extend(self.finder.resolve(map).map(Record::Code));
                }
                self.coverage.iter_mut().for_each(|coverage| coverage.observe(&side));
                self.ready.push_back(Record::Side(side));
            }
            RECORD_AUXTRACE => self.read_chunk()?,
            RECORD_FINISHED_ROUND => {
                self.take_stock();
                self.ready.push_back(Record::Round);
            }
            RECORD_AUXTRACE_INFO => self.info = TraceInfo::decode(&self.body),
            RECORD_FACT => match Fact::decode(&self.body) {
                Ok(Fact::Origin { source, target }) => self.origin = Some((source, target)),
                Ok(Fact::Gap(gap)) => self.ready.push_back(Record::Gap(gap.made_printable())),
                Ok(Fact::Unknown) => {}
                Err(BadFact::NewerFormat(version)) => return Err(Damage::NewerFormat(version)),
                Err(BadFact::Damaged) => return Err(malformed()),
            },
            kind if RECORD_COMPRESSED.contains(&kind) => return Err(Damage::Compressed),
            _ => {}
        }
        Ok(true)
    }

    /// Adds what follows from the side-band so far.
    fn take_stock(&mut self) {
        let Some(coverage) = &mut self.coverage else { return };
        self.ready.extend(coverage.advance(coverage.newest()));
        coverage.finish();
        self.ready.extend(coverage.gaps.drain(..).filter(|_| !self.has_gaps).map(Record::Gap));
    }

    fn read_chunk(&mut self) -> Result<(), Damage> {
        let parse = |mut fields: Fields<'_>| {
            let (size, offset, reference) = (fields.u64()?, TraceOffset(fields.u64()?), Tsc(fields.u64()?));
            let (_index, tid, cpu) = (fields.u32()?, fields.u32()?, fields.u32()?);
            let ring = if cpu == u32::MAX { Ring::Thread(Tid(tid)) } else { Ring::Cpu(Cpu(cpu)) };
            Some((size, Chunk { ring, offset, reference, bytes: Vec::new() }))
        };
        let (size, mut chunk) = parse(Fields(&self.body)).ok_or(Damage::Malformed(RECORD_AUXTRACE))?;
        chunk.bytes.reserve_exact(size.min(self.input.limit()) as usize);
        let result = (&mut self.input).take(size).read_to_end(&mut chunk.bytes);
        self.ready.push_back(Record::Trace(chunk));
        if result? as u64 == size { Ok(()) } else { Err(Damage::CutShort) }
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        while self.ready.is_empty() && !self.is_done {
            self.is_done = self.read_record().map(|more| !more).unwrap_or_else(|damage| {
                let remedy =
                    "end a recording with Ctrl-C or SIGTERM, and keep room on its disk; what came before is intact";
                let newest = self.coverage.as_ref().map(Coverage::newest).filter(|&time| time != Nanos(0));
                let gap = Gap::new(Cause::Corrupt, damage.to_string(), remedy).during(newest, None);
                self.ready.push_back(Record::Gap(gap));
                true
            });
            if self.is_done {
                self.take_stock();
            }
        }
        self.ready.pop_front()
    }
}

fn open_file(path: &Path, file_path: &Path) -> Result<File> {
    let name = path.display();
    match file_path.metadata() {
        Ok(metadata) if !metadata.is_file() => {
            bail!("{name} is not a recording or a perf.data file; name one with -i PATH")
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_dir() => {
            bail!("{name} is not a recording, since it has no file called `{DATA_FILE}`; name one with -i PATH")
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("{name} does not exist; make a recording with `ptscope record`, or name one with -i PATH")
        }
        _ => File::open(file_path)
            .map_err(|error| anyhow!("cannot open {name}: {error}; a recording is for its owner alone to read")),
    }
}
