//! The arguments that name a stored trace, and the part of it that is wanted.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::arguments::{DEFAULT_RECORDING, Decoding, Hiding, Under};
use super::debuginfod::Debuginfod;
use super::output::say;
use super::progress::Bar;
use super::values::{self, Moment};
use crate::code::Space;
use crate::profile::Profile;
use crate::pt::clock::Conversion;
use crate::pt::config::{Config, Filter};
use crate::session::{
    Places, RECORDING_PARTS, Recording, StreamSource, Supplied, begin_reading, begin_serving, kernel,
};
use crate::stacks::{Detail, Observer, Selection};
use crate::stream::{Setup, printable_path};
use crate::units::{Nanos, Tid};
use crate::view::format::{duration, seconds};

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Input")]
#[group(id = "stored")]
pub struct Source {
    /// A recording, a perf.data file or directory with Intel PT, or - for a pipe [default: ptscope.data]
    #[arg(short, long, value_name = "PATH")]
    pub input: Option<PathBuf>,

    /// A file of bare trace instead, whose code --map and --elf supply
    #[arg(long, value_name = "TRACE", conflicts_with_all = ["input", "time", "buildid_dir", "symfs"])]
    pub raw: Option<PathBuf>,

    /// SIZE bytes from OFFSET of FILE ran at VADDR
    #[arg(long, value_name = "FILE:OFFSET:SIZE:VADDR", value_parser = values::map, requires = "raw")]
    map: Vec<Supplied>,

    /// An ELF file ran where its headers say, or with its first segment at BASE
    #[arg(long, value_name = "FILE[@BASE]", value_parser = values::elf, requires = "raw")]
    elf: Vec<Supplied>,

    /// The processor that wrote the raw trace, for its errata
    #[arg(long, value_name = "FAMILY/MODEL", value_parser = values::cpu_model, requires = "raw")]
    cpu_model: Option<String>,

    /// An address filter limited the raw trace to this range
    #[arg(long, value_name = "START:SIZE", value_parser = values::address_range, requires = "raw")]
    range: Vec<Range<u64>>,

    /// Only this span, in seconds as listings print them, or as offsets: +2s from the first instruction, -1ms from the
    /// last; END is left out
    #[arg(long, value_name = "START,END", value_parser = values::time_range, allow_hyphen_values = true)]
    time: Option<Range<Moment>>,

    /// Look for code in this build-id cache too, as made by `perf --buildid-dir`
    #[arg(long, value_name = "DIR")]
    buildid_dir: Vec<PathBuf>,

    /// Look for code beneath this copy of the traced machine's root too
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,

    /// Fetch missing code and debug files from the servers in DEBUGINFOD_URLS, through debuginfod-find
    #[arg(long, conflicts_with = "raw")]
    debuginfod: bool,

    #[arg(skip)]
    fetcher: OnceLock<Arc<Debuginfod>>,
}

#[derive(Debug, Args)]
pub struct Spaces {
    /// Count only code that ran in these: user, kernel, guest-user, guest-kernel
    #[arg(long, value_name = "SPACE[,SPACE]", value_delimiter = ',', value_parser = values::space)]
    pub space: Vec<Space>,
}

/// The arguments of every command that reads a stored trace.
#[derive(Clone, Debug, Args)]
pub struct Input {
    #[command(flatten)]
    pub source: Source,

    /// Only these threads
    #[arg(long, value_name = "TID[,TID]", value_delimiter = ',', value_parser = values::id)]
    pub tid: Vec<u32>,

    #[command(flatten)]
    pub under: Under,

    #[command(flatten)]
    pub hiding: Hiding,

    #[command(flatten)]
    pub decoding: Decoding,

    #[arg(skip)]
    pub spaces: Vec<Space>,
}

impl Source {
    pub fn is_given(&self) -> bool {
        self.input.is_some() || self.raw.is_some()
    }

    pub fn path(&self) -> &Path {
        self.raw.as_ref().or(self.input.as_ref()).map_or(DEFAULT_RECORDING.as_ref(), PathBuf::as_path)
    }

    fn code_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.elf.iter().chain(&self.map).map(|(Supplied::Map { path, .. } | Supplied::Elf { path, .. })| path)
    }

    /// Gives up root, which must come before anything is read. `output` is a file that the command will write.
    pub fn begin_reading(&self, decoding: &Decoding, output: Option<&Path>) -> Result<()> {
        begin_reading(self.prepare_inputs(decoding)?, output.as_slice())
    }

    /// The same for a command that listens on a port.
    pub fn begin_serving(&self, decoding: &Decoding) -> Result<()> {
        begin_serving(self.prepare_inputs(decoding)?)
    }

    fn prepare_inputs<'a>(&'a self, decoding: &'a Decoding) -> Result<Vec<&'a Path>> {
        if self.debuginfod {
            let _ = self.fetcher.set(Arc::new(Debuginfod::new()?));
        }
        let code = self.code_files().chain(&self.buildid_dir).chain(&self.symfs).map(PathBuf::as_path);
        Ok([self.path()].into_iter().chain(code).chain(decoding.inputs()).collect())
    }

    /// Fails if writing `output` would destroy any of the input, by whatever name.
    pub fn refuse_as_output(&self, output: &Path) -> Result<()> {
        let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
        let Some(real) = output.canonicalize().ok().filter(|real| real.is_file()) else { return Ok(()) };
        let trace = if self.path() == "-" { "/dev/stdin".as_ref() } else { self.path() };
        let recording = if trace.ends_with("data") { trace.with_file_name("") } else { trace.to_owned() };
        let parts = RECORDING_PARTS.map(|part| recording.join(part));
        let file = Some(trace).filter(|trace| !trace.is_dir());
        let mut inputs = parts.iter().chain(self.code_files()).map(PathBuf::as_path).chain(file).filter_map(identity);
        ensure!(
            !inputs.any(|input| real.ancestors().any(|path| identity(path) == Some(input))),
            "{} is part of the input; choose another place with -o FILE",
            output.display()
        );
        Ok(())
    }

    /// Its time is added to `selection`.
    pub fn open(&self, decoding: &Decoding, selection: Selection) -> Result<Recording> {
        let path = self.path();
        let mut recording = if self.raw.is_some() {
            ensure!(
                decoding.guest.is_empty(),
                "--guest needs the host's side-band, which a raw trace lacks; leave it out"
            );
            let config = Config::minimal().overlaid(&decoding.event.clone().unwrap_or_default());
            let filters = self.range.iter().map(|range| Filter { path: None, range: range.clone() }).collect();
            let cpu_id = self.cpu_model.clone().unwrap_or_default();
            let target = printable_path(path);
            let setup =
                Setup { per_cpu: false, has_sideband_times: false, cpu_id, filters, ..Setup::new(config, target) };
            Recording::new(setup, StreamSource::open_raw(path, &[&self.elf[..], &self.map].concat())?)
        } else {
            ensure!(
                decoding.event.is_none(),
                "-e is for tracing and for --raw, since a recording has its settings; leave it out"
            );
            let fetcher = self.fetcher.get().map(|fetcher| Arc::clone(fetcher) as _);
            let places =
                Places { caches: self.buildid_dir.clone(), symfs: self.symfs.clone(), fetcher, ..Places::default() };
            let (setup, source) = StreamSource::open(path, places, &decoding.guest)?;
            Recording::new(setup, source)
        };
        if self.time.is_some() {
            clock(&recording, "--time")?;
        }
        recording.setup.guest_code |= decoding.guest_code;
        recording.guest_kernels = kernel::read_guests(&decoding.guest_kernel)?;
        let time = self.time.as_ref().map(|time| resolve(time, &recording, decoding)).transpose()?;
        Ok(recording.selecting(Selection { time, ..selection }))
    }
}

/// An offset takes a pass over the recording, which then has its index.
fn resolve(time: &Range<Moment>, recording: &Recording, decoding: &Decoding) -> Result<Range<Nanos>> {
    if let Range { start: Moment::At(start), end: Moment::At(end) } = *time {
        return Ok(start..end);
    }
    let _bar = Bar::show(recording);
    let extent = recording
        .extent(decoding.jobs())
        .context("no instruction has a time for --time to count from; leave it out")?;
    let (start, end) = (time.start.within(&extent), time.end.within(&extent));
    ensure!(
        start <= end,
        "--time runs backwards, from {} to {}, in a trace of {}; give the earlier end first",
        seconds(start),
        seconds(end),
        duration(extent.end - extent.start)
    );
    Ok(start..end)
}

impl Input {
    /// All of the recording at `path`.
    pub fn of(path: &Path, under: Under, decoding: Decoding, spaces: Vec<Space>) -> Input {
        let source = Source { input: Some(path.to_owned()), ..Source::default() };
        Input { source, tid: Vec::new(), under, hiding: Hiding::default(), decoding, spaces }
    }

    /// Gives up root, in a command that writes no file.
    pub fn begin_reading(&self) -> Result<()> {
        self.source.begin_reading(&self.decoding, None)
    }

    pub fn open(&self) -> Result<Recording> {
        let selection = Selection {
            tids: self.tid.iter().copied().map(Tid).collect(),
            spaces: self.spaces.clone(),
            under: self.under.under.clone(),
            visibility: self.hiding.visibility(),
            ..Selection::default()
        };
        self.source.open(&self.decoding, selection)
    }

    /// Like [`Input::open`], for a command that follows the flow. It warns if the trace was made without branches.
    pub fn open_flow(&self) -> Result<Recording> {
        let recording = self.open()?;
        if !recording.setup.config.has_branches() {
            say(
                "this trace was made without branches, so no instruction can be followed; `script --show ptwrite` and `dump` show what it has",
            );
        }
        Ok(recording)
    }

    pub fn decode(&self, recording: &Recording, detail: Detail, observer: &mut dyn Observer) -> Profile {
        let mut profile = self.decode_quietly(recording, detail, observer);
        self.tell_unused(&mut profile);
        profile
    }

    /// Warns of a region or a pattern that has named nothing.
    pub fn tell_unused(&self, profile: &mut Profile) {
        self.under.explain_absence(profile);
        self.hiding.tell_unused(profile);
    }

    /// [`Input::decode`] without those warnings.
    pub fn decode_quietly(&self, recording: &Recording, detail: Detail, observer: &mut dyn Observer) -> Profile {
        let _bar = Bar::show(recording);
        recording.decode(self.decoding.jobs(), detail, observer)
    }
}

/// The clock that `feature` needs.
pub fn clock(recording: &Recording, feature: &str) -> Result<Conversion> {
    recording.setup.clock().with_context(|| {
        format!("{feature} needs times, and this trace has none on perf's clock; record with `tsc`, on a machine whose clock `ptscope check` passes")
    })
}
