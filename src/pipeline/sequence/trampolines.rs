//! Names the trampolines that ftrace and kprobes write, by the KSYMBOL record of their page.

use std::collections::BTreeMap;

use crate::stream::{Memory, RuntimeCode, printable};
use crate::units::{Address, Nanos, Pid};

/// The names of the kernel's pages of trampolines, by their end.
#[derive(Debug, Default)]
pub struct Trampolines(BTreeMap<Address, String>);

impl Trampolines {
    pub fn add_page(&mut self, end: Address, name: &[u8]) {
        self.0.insert(end, printable(name));
    }

    pub fn remove_page(&mut self, end: Address) {
        self.0.remove(&end);
    }

    /// The kernel has written `bytes` where there was no code before.
    pub fn code(&self, pid: Pid, address: Address, bytes: Vec<u8>, time: Nanos) -> RuntimeCode {
        let name = self.0.range(address..).next().map_or("kprobe_insn_page", |(_, name)| name);
        RuntimeCode::of(time, pid, address, "[trampoline]".into(), Memory::named(bytes, name.to_owned()))
    }
}
