//! Copies the running kernel's text, and nothing else of its memory.

mod core;
mod late_copy;
mod modules;
mod unlisted;
mod watch;

use core::{Core, PAGE, build_id};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
pub use late_copy::LateCopy;
use modules::{Module, ModuleFiles};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};
pub use watch::KernelWatch;

use super::sys::{PerfEvent, this_thread};
use crate::code::kernel::{self, KernelSymbol};
use crate::code::kernel_names::STATIC_CALL;
use crate::host::Host;
use crate::privilege::KernelFile;
use crate::stream::{KernelCopy, KernelMetadata, ModuleSection, Patchable, Record, Whose};
use crate::units::Address;

const MAX_BPF_SIZE: u64 = 4 << 20;
/// Ranges of text that are no further apart than this are copied as one.
const MAX_HOLE: u64 = 256;

/// Empty if it cannot be read.
pub(super) fn read_kernel_file(which: KernelFile) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = Host::this_machine().open(which).and_then(|mut file| file.read_to_end(&mut bytes));
    bytes
}

/// Where the kernel's code lies. Finding that out takes far longer than copying it.
#[derive(Debug)]
pub struct Survey {
    core: Core,
    kallsyms: Vec<u8>,
    module_list: Vec<u8>,
    modules: Vec<Module>,
    files: ModuleFiles,
}

impl Survey {
    pub fn take() -> Result<Survey> {
        const FIX: &str = "`sudo ptscope check --kernel` says why";
        let core = Core::open().with_context(|| format!("cannot read /proc/kcore; {FIX}"))?;
        let module_list = read_kernel_file(KernelFile::Modules);
        let kallsyms = read_kernel_file(KernelFile::Kallsyms);
        kernel::reference(&kallsyms)
            .filter(|address| address.is_kernel())
            .with_context(|| format!("/proc/kallsyms shows no addresses; {FIX}"))?;
        let files = ModuleFiles::default();
        let mut functions = rustc_hash::FxHashMap::<&str, Vec<Address>>::default();
        for symbol in kernel::symbols(&kallsyms).filter(|symbol| symbol.is_code) {
            if let Some(module) = symbol.module {
                functions.entry(module).or_default().push(symbol.address);
            }
        }
        let describe = |listed: &kernel::Module| {
            let mut module = Module::find(&listed.name, &files)?;
            module.find_code(functions.get(&*listed.name).map_or(&[], Vec::as_slice), &core);
            module.file = None;
            Some(module)
        };
        let modules = kernel::modules(&module_list).iter().filter_map(describe).collect();
        Ok(Survey { core, module_list, modules, files, kallsyms })
    }

    /// Remembers the `.ko` files that `command` names, in case it loads them.
    pub fn expect(&mut self, command: &[OsString]) {
        self.files.mention(command.join(" ".as_ref()).as_encoded_bytes(), Path::new("."));
    }

    /// Every executable section of every module, including init sections that have been freed.
    pub fn sections(&self) -> impl Iterator<Item = &ModuleSection> {
        self.modules.iter().flat_map(|module| &module.code)
    }

    /// The records that put `copy` into a stream.
    pub fn records(&self, copy: KernelCopy) -> impl Iterator<Item = Record> {
        [Record::Kernel(Whose::Host, copy.into())].into_iter().chain(self.sections().cloned().map(Record::Section))
    }

    /// The text as it stands now.
    pub fn copy(&self) -> Result<KernelCopy> {
        let sections: Vec<ModuleSection> =
            self.sections().filter(|section| !modules::is_init(&section.section)).cloned().collect();
        let read = |(start, end): (u64, u64)| Some((Address(start), self.core.read(Address(start), end - start)?));
        let ranges = self.text_ranges(&sections)?;
        let mut text: Vec<(Address, Vec<u8>)> = ranges.iter().copied().filter_map(read).collect();
        let mut kallsyms = self.kallsyms.clone();
        self.add_thunks(&ranges, &mut text, &mut kallsyms);
        let metadata = KernelMetadata {
            build_id: build_id("/sys/kernel/notes"),
            sections,
            patchable: self.patchable(),
            ..KernelMetadata::default()
        };
        Ok(KernelCopy { kallsyms, modules: self.module_list.clone(), text, metadata })
    }

    /// Adds the thunks that `text` branches to, with a symbol for each. `ranges` are those of `text`, in order.
    fn add_thunks(&self, ranges: &[(u64, u64)], text: &mut Vec<(Address, Vec<u8>)>, kallsyms: &mut Vec<u8>) {
        let is_known = |Address(address)| {
            ranges.get(ranges.partition_point(|&(_, end)| end <= address)).is_some_and(|&(start, _)| start <= address)
        };
        let highest = Address(ranges.last().map_or(0, |&(_, end)| end));
        let of_range =
            |(start, bytes): &(Address, Vec<u8>)| unlisted::thunks_of(*start, bytes, highest, &self.core, is_known);
        let thunks: BTreeMap<Address, _> = text.iter().flat_map(of_range).map(|thunk| (thunk.start, thunk)).collect();
        let mut pages = Vec::<(Address, Vec<u8>)>::new();
        for (start, thunk) in thunks {
            let name = thunk.thunk_name().unwrap_or_default();
            kallsyms.extend(format!("{:x} t {name}\t[__builtin__thunks]\n", start.0).bytes());
            match pages.last_mut().filter(|(first, _)| first.0 / PAGE == start.0 / PAGE) {
                Some((first, bytes)) => {
                    bytes.resize((start.0 - first.0) as usize, 0xcc);
                    bytes.extend(thunk.bytes);
                }
                None => pages.push((start, thunk.bytes)),
            }
        }
        text.extend(pages);
        text.sort_by_key(|&(start, _)| start);
    }

    /// The starts and ends of the kernel's own text, the modules' `sections`, BPF programs and trampolines, in order.
    fn text_ranges(&self, sections: &[ModuleSection]) -> Result<Vec<(u64, u64)>> {
        let (start, end) = kernel::reference(&self.kallsyms)
            .zip(kernel::address_of(&self.kallsyms, "_etext"))
            .context("/proc/kallsyms does not say where the kernel's text is")?;
        let mut ranges = vec![(start.0 / PAGE * PAGE, end.0.next_multiple_of(PAGE))];
        ranges.extend(sections.iter().map(|section| (section.address.0, section.address.0 + section.size)));
        let is_generated = |symbol: &KernelSymbol<'_>| {
            symbol.module.is_some_and(|module| module == "bpf" || module.starts_with("__builtin__"))
        };
        for KernelSymbol { address, module, .. } in kernel::symbols(&self.kallsyms).filter(is_generated) {
            let length = if module == Some("bpf") {
                self.core.code_length(address, MAX_BPF_SIZE)
            } else {
                PAGE - address.0 % PAGE
            };
            ranges.push((address.0, address.0 + length));
        }
        ranges.sort_unstable();
        // Alignment leaves small holes between a module's sections, and perf wants it in one piece.
        let mut joined: Vec<(u64, u64)> = Vec::new();
        for (start, end) in ranges {
            match joined.last_mut() {
                Some((_, last_end)) if start <= *last_end + MAX_HOLE => *last_end = end.max(*last_end),
                _ => joined.push((start, end)),
            }
        }
        joined.retain(|(start, end)| start < end);
        Ok(joined)
    }

    /// The instructions that the kernel may rewrite, in its own text and in modules.
    fn patchable(&self) -> Vec<(Address, Patchable)> {
        let address = |name: String| kernel::address_of(&self.kallsyms, &name);
        let mut patchable: Vec<(Address, Patchable)> =
            self.modules.iter().flat_map(|module| module.patchable(&self.core)).collect();
        for (table, entry_size, why) in
            [("__jump_table", 16, Patchable::JumpLabel), ("static_call_sites", 8, Patchable::StaticCall)]
        {
            if let Some(start) = address(format!("__start_{table}"))
                && let Some(end) = address(format!("__stop_{table}"))
            {
                patchable.extend(self.core.sites(start..end, entry_size).into_iter().map(|site| (site, why)));
            }
        }
        let trampolines = kernel::symbols(&self.kallsyms).filter(|symbol| symbol.name.starts_with(STATIC_CALL));
        patchable.extend(trampolines.map(|symbol| (symbol.address, Patchable::StaticCall)));
        patchable
    }

    /// A copy made while a perf event is open, since opening the first one flips some jump labels.
    /// The bytes from before go into `metadata.untraced`.
    pub fn copy_as_if_tracing(&self) -> Result<KernelCopy> {
        let mut attr = perf_event_attr {
            type_: abi::PERF_TYPE_SOFTWARE,
            config: abi::PERF_COUNT_SW_DUMMY.into(),
            ..Default::default()
        };
        attr.set_exclude_kernel(1);
        attr.set_context_switch(1);
        let before = self.copy()?;
        let _event = PerfEvent::open(&attr, Some(this_thread()), None)
            .context("cannot open a perf event; `ptscope check` says why")?;
        let mut copy = self.copy()?;
        for ((start, old), (_, new)) in
            before.text.iter().zip(&copy.text).filter(|(old, new)| old.0 == new.0 && old != new)
        {
            let changed = old.iter().zip(new).zip(0..).filter(|((old, new), _)| old != new);
            copy.metadata.untraced.extend(changed.map(|((&old, _), offset)| (start.plus(offset), old)));
        }
        Ok(copy)
    }
}
