//! Opens the file behind each executable mapping as soon as it is announced, and puts it into the stream.
//!
//! What a traced process names is not trusted: a file counts only if it is regular, is ELF, and has
//! the identity that the kernel gave for the mapping.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::time::{ClockId, clock_gettime};
use rustc_hash::{FxHashMap, FxHashSet};

use super::generated::Generated;
use super::kernel::KernelWatch;
use super::{User, sys};
use crate::code::jit::JitTime;
use crate::code::{find_debug_file, identify, open_regular, own_vdso};
use crate::pt::clock::Conversion;
use crate::stream::{BuildId, Code, Content, Identity, Map, Record, Setup, Sideband, SidebandKind, Source};
use crate::units::{Nanos, Thread};

/// Changes when a file is replaced or written to.
type Version = (u64, u64, u64, i64, i64);

#[derive(Debug, Default)]
pub struct Collector {
    collected: FxHashSet<BuildId>,
    /// Saves hashing a file without a build-id once for every process that maps it.
    identified: FxHashMap<Version, Option<BuildId>>,
    /// That of 64-bit and of 32-bit processes, once it has been looked for.
    vdsos: [Option<Option<BuildId>>; 2],
    generated: Generated,
    kernel: Option<KernelWatch>,
    /// `None` where records go by the monotonic clock, or by one that we cannot read.
    conversion: Option<Conversion>,
    newest: Nanos,
}

impl Collector {
    pub(super) fn new(setup: &Setup, kernel: Option<KernelWatch>) -> Collector {
        Collector {
            kernel,
            conversion: setup.conversion.filter(|_| setup.source == Source::Hardware),
            ..Collector::default()
        }
    }

    /// Gives each mapping of a round the id of its code, and puts the code before the first mapping of it.
    pub fn process(&mut self, round: Vec<Record>) -> Vec<Record> {
        let mut out = Vec::with_capacity(round.len());
        for mut record in round {
            match &mut record {
                Record::Sideband(sideband) => self.observe(sideband, &mut out),
                Record::Round => self.look(false, &mut out),
                _ => {}
            }
            out.push(record);
        }
        out
    }

    /// What is still to be had once tracing has ended.
    pub fn finish(&mut self) -> Vec<Record> {
        let mut out = Vec::new();
        self.look(true, &mut out);
        out
    }

    fn look(&mut self, is_last: bool, out: &mut Vec<Record>) {
        let (now, nanos) = self.clock();
        self.kernel.iter_mut().for_each(|kernel| kernel.update(now, out));
        self.generated.update(now, is_last, nanos, out);
    }

    /// The time, and what turns a JIT compiler's times into ours.
    fn clock(&self) -> (Nanos, impl Fn(JitTime) -> Nanos + use<>) {
        let (conversion, monotonic) = (
            self.conversion,
            clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Nanos(0), |time| std::time::Duration::from(time).into()),
        );
        let now = conversion.and_then(|conversion| conversion.nanos(sys::read_tsc())).unwrap_or(self.newest);
        (now, move |time| match time {
            JitTime::Monotonic(time) => now - (monotonic - time),
            JitTime::Counter(tsc) => {
                conversion.and_then(|conversion| conversion.nanos(tsc)).unwrap_or_default().min(now)
            }
        })
    }

    fn observe(&mut self, sideband: &mut Sideband, out: &mut Vec<Record>) {
        self.newest = self.newest.max(sideband.time);
        self.kernel.iter_mut().for_each(|kernel| kernel.observe(sideband, out));
        match &mut sideband.kind {
            SidebandKind::Map(map) if !map.start.is_kernel() => {
                let is_found = if map.is_vdso() { self.collect_vdso(map, out) } else { self.collect(map, out) };
                if is_found.is_none() {
                    self.generated.add(map, sideband.time);
                }
            }
            &mut (SidebandKind::Exit(thread) | SidebandKind::Comm { thread, exec: true, .. })
                if thread == Thread::leader(thread.pid) =>
            {
                let (now, nanos) = self.clock();
                self.generated.end(thread.pid, now, nanos, out);
            }
            _ => {}
        }
    }

    fn collect_vdso(&mut self, map: &mut Map, out: &mut Vec<Record>) -> Option<()> {
        let first = || {
            let file = own_vdso(map.start)?;
            let id = identify(&file)?;
            out.push(Record::Code(Code { id, path: map.path.clone(), content: Content::elf(file, None) }));
            Some(id)
        };
        map.identity =
            Identity::Build((*self.vdsos[usize::from(map.start.0 <= u32::MAX.into())].get_or_insert_with(first))?);
        Some(())
    }

    /// `None` if no file with its code can be opened.
    fn collect(&mut self, map: &mut Map, out: &mut Vec<Record>) -> Option<()> {
        if matches!(map.identity, Identity::Build(id) if self.collected.contains(&id)) {
            return Some(());
        }
        let (id, file) =
            map.is_file().then(|| candidates(map))?.find_map(|path| self.verify(open_regular(&path)?, map.identity))?;
        map.identity = Identity::Build(id);
        if self.collected.insert(id) {
            let roots = [format!("/proc/{}/root", map.thread.tid).into(), "/".into()];
            let debug =
                User::act(User::behind(map.thread.tid).as_ref(), || Ok(find_debug_file(&file, &map.path, &roots)));
            out.push(Record::Code(Code {
                id,
                path: map.path.clone(),
                content: Content::elf(file, debug.ok().flatten()),
            }));
        }
        Some(())
    }

    fn verify(&mut self, file: File, identity: Identity) -> Option<(BuildId, File)> {
        let metadata = file.metadata().ok()?;
        // Overlay and btrfs files have another device than their mappings, so the inode has to do.
        if matches!(identity, Identity::Inode { inode, .. } if inode != metadata.ino()) {
            return None;
        }
        let version = (metadata.dev(), metadata.ino(), metadata.size(), metadata.ctime(), metadata.ctime_nsec());
        let id = (*self.identified.entry(version).or_insert_with(|| identify(&file)))?;
        (!matches!(identity, Identity::Build(wanted) if wanted != id)).then_some((id, file))
    }
}

/// The mapping itself needs privilege; the path may be in another mount namespace, or deleted; the process may be gone.
fn candidates(map: &Map) -> impl Iterator<Item = PathBuf> + use<> {
    let process = PathBuf::from(format!("/proc/{}", map.thread.tid));
    let mapping = format!("map_files/{:x}-{:x}", map.start.0, map.start.0.wrapping_add(map.length));
    let beneath_root = process.join("root").join(map.path.strip_prefix("/").unwrap_or(&map.path));
    let is_deleted = map.path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
    let open = is_deleted
        .then(|| process.join("fd").read_dir())
        .into_iter()
        .flatten()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    [process.join(mapping), beneath_root, process.join("exe"), map.path.clone()].into_iter().chain(open)
}
