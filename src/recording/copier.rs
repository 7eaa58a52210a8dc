//! Copies code into a recording, on a thread of its own, so that a large file does not hold up the trace.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::JoinHandle;

use nix::fcntl::renameat;
use nix::unistd::{UnlinkatFlags, unlinkat};
use rustc_hash::FxHashSet;

use super::destination::create_file;
use super::format::*;
use super::{kcore, runtime_code};
use crate::code::split_files;
use crate::stage::{self, queue};
use crate::stream::{BuildId, Code, CodeFile, Content, Map, Record, Sideband, SidebandKind, Whose, printable_path};

/// A larger file of debug information stays where it is, to be looked for when the recording is read.
const MAX_DEBUG_FILE: u64 = 256 << 20;

/// How many bytes of code in memory may wait to be copied. After that, the writer waits for the disk.
const MAX_WAITING: usize = 64 << 20;

/// How many bytes have been copied.
#[derive(Clone, Copy, Debug, Default)]
pub struct Copied {
    pub files: u64,
    pub runtime_code: u64,
}

/// Holds the thread until it has been joined.
#[derive(Debug)]
pub struct Copier(Option<CopyThread>);

#[derive(Debug)]
struct CopyThread {
    records: queue::Sender<Record>,
    handle: JoinHandle<io::Result<Copied>>,
}

impl Copier {
    pub fn start(directory: OwnedFd) -> Copier {
        let (records, queue) = queue::new();
        let handle = stage::spawn("copy", move || run(&directory, queue));
        Copier(Some(CopyThread { records, handle }))
    }

    /// Queues the code that `record` holds or names.
    pub fn copy(&self, record: &Record) {
        if let Some(thread) = &self.0 {
            thread.records.wait_for_room(MAX_WAITING);
            // Sending fails only if the thread has failed, which `check` reports.
            thread.records.send(record.clone(), record.footprint());
        }
    }

    /// Returns the thread's error, if it has failed.
    pub fn check(&mut self) -> io::Result<()> {
        if self.0.as_ref().is_some_and(|thread| thread.handle.is_finished()) {
            self.finish()?;
        }
        Ok(())
    }

    /// Waits until all that is queued has been copied.
    pub fn finish(&mut self) -> io::Result<Copied> {
        let Some(CopyThread { records, handle }) = self.0.take() else { return Ok(Copied::default()) };
        drop(records);
        stage::outcome(handle.join())
    }
}

fn run(directory: &OwnedFd, queue: queue::Receiver<Record>) -> io::Result<Copied> {
    let mut copied = Copied::default();
    let mut runtime_code_file = None;
    let (mut written, mut supplements) = (FxHashSet::default(), FxHashSet::default());
    for record in queue {
        match record {
            Record::Sideband(Sideband { kind: SidebandKind::Map(map), .. }) => {
                if let Ok(code) = &map.code {
                    copied.files += copy_code(code, &mut supplements, |file, path| copy(file, directory, path))?;
                }
            }
            Record::Kernel(Whose::Host, kernel) => {
                copied.files += kcore::write(&kernel, directory, Path::new(KERNEL_DIR))?
            }
            Record::Kernel(Whose::Guest(pid), kernel) => {
                let name = pid.map_or(ANY_GUEST.into(), |pid| pid.to_string());
                copied.files += kcore::write(&kernel, directory, &Path::new(GUESTS_DIR).join(name))?;
            }
            Record::RuntimeCode(runtime_code) => {
                let file = match &mut runtime_code_file {
                    Some(file) => file,
                    None => runtime_code_file.insert(create_file(directory, Path::new(RUNTIME_CODE_FILE))?),
                };
                let bytes = runtime_code::encode(&runtime_code, &mut written);
                file.write_all(&bytes)?;
                copied.runtime_code += bytes.len() as u64;
            }
            _ => {}
        }
    }
    Ok(copied)
}

/// Has an ELF file and its debug files put into a recording's build-id cache, which has the `supplements` already.
/// `copy` gets each with its path in the recording.
pub(super) fn copy_code(
    code: &Code,
    supplements: &mut FxHashSet<BuildId>,
    mut copy: impl FnMut(&File, &Path) -> io::Result<u64>,
) -> io::Result<u64> {
    let Content::Elf(files) = &code.content else { return Ok(0) };
    let open =
        |file: &CodeFile| file.open().map_err(|why| io::Error::other(format!("{} {why}", printable_path(&code.path))));
    let entry = Path::new(CODE_DIR).join(cache_path(code.id));
    let name = if *code.path == *Map::VDSO { "vdso" } else { "elf" };
    let mut size = copy(&*open(&files.code)?, &entry.join(name))?;
    let mut copy_debug = |file: &File, path: &Path| {
        if file.metadata().is_ok_and(|metadata| metadata.len() <= MAX_DEBUG_FILE) {
            size += copy(file, path)?;
        }
        io::Result::Ok(())
    };
    if let Some(debug) = &files.debug {
        copy_debug(&*open(debug)?, &entry.join("debug"))?;
    }
    if let Some((id, supplement)) = files.supplement.as_ref().filter(|(id, _)| supplements.insert(*id)) {
        copy_debug(&*open(supplement)?, &Path::new(CODE_DIR).join(cache_path(*id)).join("debug"))?;
    }
    for (name, file) in split_files(files, &code.path) {
        copy_debug(&file, &entry.join(name))?;
    }
    Ok(size)
}

/// Copies, and never links: the original's owner could change it. A copy that is cut short never gets its name.
///
/// An original that cannot be read is left out, and its code becomes a gap. Its owner must not end the recording.
fn copy(original: &File, directory: &OwnedFd, path: &Path) -> io::Result<u64> {
    let Ok(metadata) = original.metadata() else { return Ok(0) };
    let partial = path.with_extension("part");
    let mut copy = create_file(directory, &partial)?;
    let mut offset = 0;
    let mut buffer = vec![0; metadata.len().min(1 << 20) as usize];
    while offset < metadata.len() {
        let Ok(length) = original.read_at(&mut buffer, offset) else {
            unlinkat(directory, &partial, UnlinkatFlags::NoRemoveDir)?;
            return Ok(0);
        };
        if length == 0 {
            break;
        }
        copy.write_all(&buffer[..length])?;
        offset += length as u64;
    }
    // It only tells whether a source file is newer than the build, so a file system may refuse it.
    let _ = metadata.modified().and_then(|time| copy.set_modified(time));
    renameat(directory, &partial, directory, path)?;
    Ok(offset)
}
