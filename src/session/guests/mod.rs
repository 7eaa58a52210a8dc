//! Joins the side-band that `ptscope guest` has recorded in guests to their host's recording.

mod arriving;
mod interleave;
mod live;
mod matching;
mod survey;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use interleave::{GuestStream, Interleaved, Source};
pub use live::{GuestPipe, LiveGuests};
use matching::Matched;
use survey::{GuestSurvey, HostSurvey};

use super::recorder::write_failure;
use crate::pipeline::Records;
use crate::privilege;
use crate::pt::config::Term;
use crate::recording::{DATA_FILE, Destination, GUEST_SIDEBAND_DIR, Places, Reader, Writer};
use crate::stream::{Gap, Record, Setup, TraceMode, Vm, Warning};
use crate::units::{Nanos, Pid};

/// A directory that `ptscope guest` has written, and its hypervisor if that is given.
pub type GuestPath = (Option<Pid>, PathBuf);

fn open_guest(path: &Path, host_places: &Places) -> Result<Reader> {
    let name = path.display();
    const REMEDY: &str = "run `sudo ptscope guest -o DIR` in the guest, and copy all of DIR out";
    ensure!(
        privilege::is_file(&path.join(DATA_FILE)),
        "{name} is not a directory that holds a guest's side-band; {REMEDY}"
    );
    let places = Places { is_of_guest: true, symfs: None, ..host_places.clone() };
    let reader = Reader::open(path, places).map_err(|error| anyhow!("{error:#}; {REMEDY}"))?;
    ensure!(
        reader.setup.mode == TraceMode::GuestSideband,
        "{name} is a recording of a trace, not a guest's side-band; {REMEDY}"
    );
    Ok(reader)
}

/// Those that `store` has put into the recording in `directory`.
fn stored(directory: &Path) -> Vec<GuestPath> {
    let entries = privilege::entries(&directory.join(GUEST_SIDEBAND_DIR)).into_iter().flatten();
    let mut guests: Vec<GuestPath> =
        entries.filter_map(|entry| Some((Some(Pid(entry.file_name()?.to_str()?.parse().ok()?)), entry))).collect();
    guests.sort();
    guests
}

fn survey_host(path: &Path) -> Result<HostSurvey> {
    ensure!(
        privilege::is_dir(path) || privilege::is_file(path),
        "--guest reads the recording twice, so it cannot be a pipe; save it first"
    );
    let reader = Reader::open(path, Places::default())?;
    ensure!(
        reader.setup.mode != TraceMode::GuestSideband,
        "{} is a guest's side-band, and holds no trace; name the host's recording with -i",
        path.display()
    );
    require_fit_for_guests(&reader.setup)?;
    Ok(HostSurvey::take(reader))
}

fn require_fit_for_guests(host: &Setup) -> Result<()> {
    ensure!(host.traces_kernel, "--guest needs a trace that tells a guest from its host; record again with --kernel");
    ensure!(
        host.config.has(Term::MTC) && host.sideband_clock().is_some(),
        "--guest needs `tsc` and `mtc` to tell a guest's threads apart; record again with both, as is the default"
    );
    Ok(())
}

/// Numbers the guest that comes after those of the `earlier` hypervisors, and adds its vCPUs to the `host`'s setup.
fn add_guest(host: &mut Setup, earlier: &[Pid], matched: &Matched) -> Result<Vm> {
    let pid = matched.hypervisor;
    ensure!(!earlier.contains(&pid), "--guest is given twice for the guest of pid {pid}; give one for each");
    let vm = Vm::new(earlier.len()).with_context(|| format!("give --guest for at most {} guests", Vm::MAX))?;
    host.vcpus.extend(matched.runners.iter().map(|&(runner, cpu)| (runner, vm.cpu(cpu))));
    Ok(vm)
}

/// The outer error is for something that is no guest's side-band, and the inner for one that does not fit.
fn find_machine(host: &HostSurvey, (hypervisor, path): &GuestPath) -> Result<Result<Matched, Warning>> {
    let open = || open_guest(path, &Places::default());
    let guest = GuestSurvey::take(open()?);
    let matched =
        matching::choose(host, &guest, *hypervisor, || open().into_iter().flat_map(Reader::records_without_trace));
    Ok(matched.map_err(|why| Warning::guest_not_used(path, &why)))
}

/// The guests whose side-band fits a host's recording.
#[derive(Default)]
pub struct Guests {
    guests: Vec<(PathBuf, Matched, Vm)>,
    warnings: Vec<Warning>,
    /// When the host's recording starts. `None` if no guest is given or stored.
    start: Option<Nanos>,
}

impl Guests {
    /// Of the `given` guests and those that the recording at `path` holds. The setup is the host's, with their vCPUs.
    pub fn find(path: &Path, host: &Reader, given: &[GuestPath]) -> Result<(Setup, Guests)> {
        let mut setup = host.setup.clone();
        let stored = host.directory.as_deref().map(stored).unwrap_or_default();
        if given.is_empty() && stored.is_empty() {
            return Ok((setup, Guests::default()));
        }
        let survey = survey_host(path)?;
        let mut warnings = Vec::new();
        let mut hypervisors = Vec::new();
        let mut guests = Vec::new();
        for (index, guest) in given.iter().chain(&stored).enumerate() {
            let is_stored = index >= given.len();
            // One that is given takes the place of the one that is stored.
            if is_stored && guest.0.is_some_and(|pid| hypervisors.contains(&pid)) {
                continue;
            }
            let found = match find_machine(&survey, guest) {
                Err(error) if is_stored => Err(Warning::verbatim(&format!("{error:#}"))),
                found => found?,
            };
            let matched = match found {
                Ok(matched) => matched,
                Err(warning) => {
                    warnings.push(warning);
                    continue;
                }
            };
            let vm = add_guest(&mut setup, &hypervisors, &matched)?;
            hypervisors.push(matched.hypervisor);
            warnings.extend(matched.caveats.iter().map(|caveat| Warning::of_guest_sideband(&guest.1, caveat)));
            guests.push((guest.1.clone(), matched, vm));
        }
        Ok((setup, Guests { guests, warnings, start: Some(survey.time.start) }))
    }

    /// The stream of `host`, with their side-band.
    pub fn join(&self, host: Reader, places: &Places) -> Result<Records<'static>> {
        let Some(start) = self.start else { return Ok(Box::new(host)) };
        let open = |(path, matched, vm): &(PathBuf, Matched, Vm)| {
            let reader = open_guest(path, places)?;
            Ok(GuestStream::new(&reader.setup.clone(), Source::Stored(reader.into()), matched.clone(), *vm))
        };
        let streams = self.guests.iter().map(open).collect::<Result<_>>()?;
        let lossy = self.guests.iter().filter(|(_, matched, _)| matched.has_lost_records);
        let gaps = lossy.map(|(_, matched, _)| Record::Gap(Gap::lost_guest_records(matched.hypervisor)));
        let first = Vec::from_iter(self.warnings.iter().cloned().map(Record::Warning).chain(gaps));
        Ok(Box::new(first.into_iter().chain(Interleaved::new(&host.setup.clone(), Box::new(host), streams, start))))
    }
}

/// Copies a guest's side-band into the recording at `path`, if it fits. Returns its hypervisor, and what it lacks.
pub fn store(path: &Path, guest: &GuestPath) -> Result<(Pid, Vec<Warning>)> {
    ensure!(
        privilege::is_dir(path),
        "{} is not a directory that `ptscope record` has made; name one with -i",
        path.display()
    );
    let Matched { hypervisor, caveats, .. } =
        find_machine(&survey_host(path)?, guest)?.map_err(|warning| anyhow!("{warning}"))?;
    // Writing it anew copies only what is used, and follows no link that a guest has made.
    let mut reader = open_guest(&guest.1, &Places::default())?;
    let (destination, mut writer) = start_stored(path, hypervisor, &reader.setup)?;
    let written = reader.try_for_each(|record| writer.write(&record)).and_then(|()| writer.finish());
    written.map_err(|error| write_failure(path, &error))?;
    destination.commit()?;
    Ok((hypervisor, caveats.iter().map(|caveat| Warning::of_guest_sideband(&guest.1, caveat)).collect()))
}

/// Begins the place for the side-band of a guest within its host's `recording`.
fn start_stored(recording: &Path, hypervisor: Pid, guest: &Setup) -> Result<(Destination, Writer)> {
    let parent = recording.join(GUEST_SIDEBAND_DIR);
    if !privilege::is_dir(&parent) {
        privilege::create_directory(&parent).map_err(|error| write_failure(recording, &error))?;
    }
    let destination = Destination::prepare(&parent.join(hypervisor.to_string()))?;
    let writer = Writer::create(&destination, guest).map_err(|error| write_failure(recording, &error))?;
    Ok((destination, writer))
}
