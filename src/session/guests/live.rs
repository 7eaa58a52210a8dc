//! Follows guests while their host is traced, by the side-band that they stream.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

use super::arriving::Arriving;
use super::interleave::{GuestStream, Interleaved, Source};
use super::matching::{self, Matched};
use super::survey::{GuestSurvey, HostSurvey};
use super::{add_guest, require_fit_for_guests, start_stored};
use crate::capture::{Control, present_vcpus, read_tsc};
use crate::pipeline::Records;
use crate::stream::{Record, Setup, Vm};
use crate::units::{Nanos, Pid};

/// A pipe that `ptscope guest` writes to, and its hypervisor if that is given.
pub struct GuestPipe {
    pub hypervisor: Option<Pid>,
    pub path: PathBuf,
    pub file: File,
}

#[derive(Default)]
pub struct LiveGuests {
    guests: Vec<(Arriving, Matched, Vm)>,
    /// They hold the guests' code.
    directories: Vec<TempDir>,
}

impl LiveGuests {
    /// Waits until each guest has sent its kernel and its mappings, and adds its vCPUs to the host's `setup`.
    /// Without any `traced` processes, all are.
    pub fn open(pipes: Vec<GuestPipe>, setup: &mut Setup, traced: &[Pid], control: &Control) -> Result<LiveGuests> {
        let mut all = LiveGuests::default();
        for GuestPipe { hypervisor, path, file } in pipes {
            require_fit_for_guests(setup)?;
            let directory = tempfile::tempdir().context("cannot make a directory in TMPDIR for a guest's code")?;
            let open = || {
                let guest = Arriving::open(&path, file, directory.path(), control)?;
                let matched = find_machine(&guest, setup, hypervisor, traced).map_err(|why| anyhow!(why))?;
                anyhow::Ok((guest, matched))
            };
            let (guest, matched) = open().with_context(|| format!("cannot follow the guest in {}", path.display()))?;
            let earlier = Vec::from_iter(all.guests.iter().map(|(_, matched, _)| matched.hypervisor));
            let vm = add_guest(setup, &earlier, &matched)?;
            all.guests.push((guest, matched, vm));
            all.directories.push(directory);
        }
        Ok(all)
    }

    /// Has their side-band stored in the host's `recording`, as `store` would.
    pub fn keep_in(&mut self, recording: &Path) -> Result<()> {
        for (guest, matched, _) in &mut self.guests {
            let (destination, writer) = start_stored(recording, matched.hypervisor, &guest.setup)?;
            destination.commit()?;
            guest.keep_in(writer);
        }
        Ok(())
    }

    /// The `host`'s records with the guests'. What it also returns must be kept for as long as those are decoded.
    pub fn join<'a>(self, setup: &Setup, host: Records<'a>, start: Nanos) -> (Records<'a>, Vec<TempDir>) {
        let stream = |(guest, matched, vm): (Arriving, _, _)| {
            GuestStream::new(&guest.setup.clone(), Source::Live(guest.into()), matched, vm)
        };
        let records: Records<'a> = match self.guests.is_empty() {
            true => host,
            false => Box::new(Interleaved::new(setup, host, self.guests.into_iter().map(stream).collect(), start)),
        };
        (records, self.directories)
    }
}

/// Nothing has been traced yet, so only the wall clocks of host and guest can identify the VM.
fn find_machine(guest: &Arriving, setup: &Setup, hypervisor: Option<Pid>, traced: &[Pid]) -> Result<Matched, String> {
    let facts = present_vcpus(|| setup.nanos(read_tsc()).unwrap_or_default());
    let mut host = HostSurvey { time: Nanos(0)..Nanos::NEVER, ..HostSurvey::of(setup, facts.into_iter()) };
    host.have_run.extend(host.machines.keys().filter(|pid| traced.is_empty() || traced.contains(pid)));
    let facts = guest.first_round.iter().filter(|record| matches!(record, Record::Fact(_))).cloned();
    let first = GuestSurvey::of(&guest.setup, facts);
    // It has no end yet, and any will do that lies after its start.
    let end = first.start.unwrap_or_default() + Nanos(1_000_000);
    let survey = GuestSurvey { end, is_cut_short: false, ..first };
    let only_traced = Vec::from_iter(host.have_run.iter().copied());
    let hypervisor = hypervisor.or(only_traced.first().copied().filter(|_| only_traced.len() == 1));
    let mut matched = matching::choose(&host, &survey, hypervisor, std::iter::empty)?;
    matched.time.end = Nanos::NEVER;
    Ok(matched)
}
