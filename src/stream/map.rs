//! An executable mapping, as an MMAP2 record gives it.

use std::path::PathBuf;
use std::sync::Arc;

use super::build_id::BuildId;
use super::code::{Code, Content, Unavailable};
use super::memory::Memory;
use crate::units::{Address, FileOffset, Thread};

/// An executable mapping. It replaces whatever it overlaps; nothing reports an unmapping.
#[derive(Clone, Debug)]
pub struct Map {
    pub thread: Thread,
    pub start: Address,
    pub length: u64,
    pub offset: FileOffset,
    pub identity: Identity,
    pub protection: u32,
    pub flags: u32,
    pub path: PathBuf,
    /// Not found, until a collector or a reader has looked for it.
    pub code: Result<Code, Unavailable>,
    /// Whether it stands for a `RuntimeCode` record, and not for one of the kernel's.
    pub is_runtime_code: bool,
}

impl Map {
    pub const ANONYMOUS: &str = "//anon";
    pub const VDSO: &str = "[vdso]";
    /// The page in which the kernel steps the instructions that uprobes have replaced.
    pub const UPROBES: &str = "[uprobes]";
    /// Kernel text without a symbol, for the time in which it may have been either of two programs.
    pub const REPLACED: &str = "[replaced]";
    /// No mapping, but our mark at address zero of a process that holds a virtual machine. As a mapping, it has a time
    /// and goes with the address space.
    pub const VM_MARK: &str = "[holds a virtual machine]";

    pub const KERNEL: &str = "[kernel.kallsyms]";
    pub const JIT: &str = "[jit]";

    /// From the first byte on.
    pub fn new(thread: Thread, start: Address, length: u64, identity: Identity, path: PathBuf) -> Map {
        let protection = (libc::PROT_READ | libc::PROT_EXEC) as u32;
        let flags = libc::MAP_PRIVATE as u32;
        Map {
            thread,
            start,
            length,
            offset: FileOffset(0),
            identity,
            protection,
            flags,
            path,
            code: Err(Unavailable::NotFound),
            is_runtime_code: false,
        }
    }

    pub fn of(code: &Code, thread: Thread, start: Address, length: u64) -> Map {
        let mut map = Map::new(thread, start, length, Identity::UNKNOWN, code.path.to_path_buf());
        map.set_code(Ok(code.clone()));
        map
    }

    /// From now on the mapping goes by the id of its code, which a recording is then searched for.
    pub fn set_code(&mut self, code: Result<Code, Unavailable>) {
        if let Ok(code) = &code {
            self.identity = Identity::Build(code.id);
        }
        self.code = code;
    }

    /// Whether it only announces a JIT compiler's dump of its code.
    pub fn is_jitdump(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == Map::VDSO
    }

    pub fn is_writable(&self) -> bool {
        self.protection & libc::PROT_WRITE as u32 != 0
    }

    pub fn is_executable(&self) -> bool {
        self.protection & libc::PROT_EXEC as u32 != 0
    }

    /// The bytes that differ from the file, if it stands for [`RuntimeCode::of_edits`](super::RuntimeCode::of_edits).
    pub fn edits(&self) -> Option<(BuildId, &Arc<Memory>)> {
        match &self.code {
            Ok(Code { id, content: Content::Memory(memory), .. }) if self.is_runtime_code && self.length == 0 => {
                Some((*id, memory))
            }
            _ => None,
        }
    }

    /// Where the first byte of its file would be.
    pub fn file_start(&self) -> u64 {
        self.start.0.wrapping_sub(self.offset.0)
    }

    /// Whether it puts other code over some of `earlier`.
    pub fn replaces(&self, earlier: &Map) -> bool {
        let overlaps = self.start < earlier.start.plus(earlier.length) && earlier.start < self.start.plus(self.length);
        let is_same = (&self.path, self.file_start()) == (&earlier.path, earlier.file_start());
        self.thread.pid == earlier.thread.pid && overlaps && !is_same
    }

    /// Whether the path names a file, or did before the file was deleted.
    pub fn is_file(&self) -> bool {
        self.path.is_absolute() && self.path.as_os_str() != Map::ANONYMOUS && !self.start.is_kernel()
    }
}

/// How a mapping says which file it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Identity {
    /// All zero where there is no file or the record does not say.
    Inode {
        major: u32,
        minor: u32,
        inode: u64,
        generation: u64,
    },
    Build(BuildId),
}

impl Identity {
    pub const UNKNOWN: Identity = Identity::Inode { major: 0, minor: 0, inode: 0, generation: 0 };
}
