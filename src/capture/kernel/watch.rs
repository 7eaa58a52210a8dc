//! Captures the modules and BPF programs that are loaded during a recording, while they are there.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::modules::{Module, is_init};
use super::unlisted::{Unlisted, thunks_of};
use super::{Survey, read_kernel_file};
use crate::code::kernel;
use crate::code::module::{Loaded, drop_aliases};
use crate::privilege::sys::path_of;
use crate::privilege::{KernelFile, ProcEntry, open_in_proc};
use crate::stream::{
    Cause, Gap, Memory, ModuleSection, Owner, Patchable, Record, RuntimeCode, Sideband, SidebandKind, Symbol, Whose,
    printable,
};
use crate::units::{Address, FileOffset, Nanos, ObjectAddress, Pid};

/// How often /proc/modules is read where no tracepoint announces changes.
const POLL_PERIOD: Nanos = Nanos(100_000_000);

/// A module was loaded or unloaded.
#[derive(Debug)]
struct Change {
    time: Nanos,
    name: String,
    is_gone: bool,
}

#[derive(Debug)]
pub struct KernelWatch {
    survey: Survey,
    /// `None` until the copy of the kernel has come.
    unlisted: Option<Unlisted>,
    has_tracepoints: bool,
    /// What the tracepoints have reported in this round.
    changes: Vec<Change>,
    last_poll: Option<Nanos>,
    /// Modules whose symbols cannot be read until they have started, with their times of loading.
    starting: Vec<(Nanos, String)>,
    /// The init sections that are in the stream and are not yet known to have been freed.
    init_code: Vec<ModuleSection>,
    /// Those of the kernel's global symbols, by name.
    addresses: OnceCell<FxHashMap<String, Address>>,
}

impl KernelWatch {
    pub fn new(survey: Survey, has_tracepoints: bool) -> KernelWatch {
        KernelWatch {
            survey,
            unlisted: None,
            has_tracepoints,
            changes: Vec::new(),
            last_poll: None,
            starting: Vec::new(),
            init_code: Vec::new(),
            addresses: OnceCell::new(),
        }
    }

    /// Adds the code that has come and gone to `records`, whose rounds have ended by `now`.
    pub fn process(&mut self, records: Vec<Record>, now: Nanos) -> Vec<Record> {
        let mut out = Vec::with_capacity(records.len());
        let loads = Vec::from_iter(bpf_loads(&records));
        for record in records {
            match &record {
                Record::Sideband(sideband) => self.observe(sideband, &loads, &mut out),
                Record::Round => self.update(now, &mut out),
                Record::Kernel(Whose::Host, copy) => {
                    let ranges = copy.text.iter().map(|(start, bytes)| *start..start.plus(bytes.len() as u64));
                    self.unlisted = Some(Unlisted::new(ranges));
                }
                Record::Trace(chunk) => self.unlisted.iter_mut().for_each(|unlisted| unlisted.scan(chunk)),
                _ => {}
            }
            out.push(record);
        }
        out
    }

    /// Takes in the text that `records` add or take away.
    fn note_listed(&mut self, records: &[Record]) {
        for record in records {
            if let (Record::RuntimeCode(code), Some(unlisted)) = (record, &mut self.unlisted) {
                unlisted.note(code);
            }
        }
    }

    /// `loads` are all those of BPF programs that are known to have happened by now.
    fn observe(&mut self, sideband: &Sideband, loads: &[(Nanos, Range<Address>)], out: &mut Vec<Record>) {
        match sideband.kind {
            // Trampolines and the slots of kprobes come with their bytes.
            SidebandKind::Poke { address, ref new, .. } => {
                if let Some(unlisted) = self.unlisted.as_mut().filter(|unlisted| !unlisted.is_listed(address)) {
                    unlisted.note(&RuntimeCode::of(
                        sideband.time,
                        Pid(0),
                        address,
                        PathBuf::new(),
                        Memory::of(new.clone()),
                    ));
                }
            }
            SidebandKind::Module { ref name, is_gone } => {
                let loader = sideband.thread.tid;
                if let Ok(command_line) = std::fs::read(format!("/proc/{loader}/cmdline"))
                    && let Ok(directory) = open_in_proc(loader, ProcEntry::WorkingDirectory)
                    && let Ok(directory) = path_of(&directory).read_link()
                {
                    self.survey.files.mention(&command_line, &directory);
                }
                self.changes.push(Change { time: sideband.time, name: printable(name), is_gone });
            }
            SidebandKind::KernelSymbol { address, length, is_bpf: true, is_gone: false, ref name } => {
                let name = printable(name);
                let is_successor = |(time, place): &(Nanos, Range<Address>)| {
                    *time > sideband.time && place.start < address.plus(length.into()) && address < place.end
                };
                let bytes = self.survey.core.read(address, length.into()).filter(|_| !loads.iter().any(is_successor));
                // A program that has been freed already reads as zeros or INT3.
                out.push(Record::RuntimeCode(match bytes.filter(|bytes| !matches!(bytes[..], [] | [0 | 0xcc, ..])) {
                    Some(bytes) => {
                        RuntimeCode::of(sideband.time, Pid(0), address, "[bpf]".into(), Memory::named(bytes, name))
                    }
                    None => absent(sideband.time, address, length.into(), format!("[bpf] {name}")),
                }));
                self.note_listed(&out[out.len() - 1..]);
            }
            _ => {}
        }
    }

    /// A round has ended, at `now`.
    pub fn update(&mut self, now: Nanos, out: &mut Vec<Record>) {
        let first = out.len();
        self.update_modules(now, out);
        self.note_listed(&out[first..]);
        // The text of a module that is starting will be listed soon.
        if let Some(unlisted) = self.unlisted.as_mut().filter(|_| self.starting.is_empty()) {
            unlisted.update(&self.survey.core, now, out);
        }
    }

    fn update_modules(&mut self, now: Nanos, out: &mut Vec<Record>) {
        let mut changes = std::mem::take(&mut self.changes);
        // The first poll finds what changed while the kernel was being surveyed.
        if self.last_poll.is_none_or(|last| !self.has_tracepoints && last + POLL_PERIOD <= now) {
            let since = self.last_poll.replace(now).unwrap_or_default();
            let mut polled = self.poll(since);
            polled.retain(|new| !changes.iter().any(|known| known.name == new.name && known.is_gone == new.is_gone));
            changes.extend(polled);
        }
        changes.sort_by_key(|change| change.time);
        for (since, name) in std::mem::take(&mut self.starting) {
            self.capture(&name, since, out);
        }
        for (index, Change { time, name, is_gone }) in changes.iter().enumerate() {
            self.retire(name, *is_gone, *time, out);
            let is_brief = changes[index + 1..].iter().any(|later| later.name == *name && later.is_gone);
            if !is_gone && (is_brief || !self.capture(name, *time, out)) {
                let detail =
                    format!("the module [{name}] was loaded and unloaded before any of its sections could be copied");
                out.push(Record::Gap(
                    Gap::new(Cause::MissingCode, detail, "keep a module loaded for a second or more")
                        .during(Some(*time), Some(now)),
                ));
            }
        }
    }

    /// How /proc/modules differs from the modules that are known. Each change is dated `time`.
    fn poll(&self, time: Nanos) -> Vec<Change> {
        let listed = kernel::modules(&read_kernel_file(KernelFile::Modules));
        let known = &self.survey.modules;
        let gone = known.iter().filter(|module| !module.is_loaded());
        let mut changes: Vec<Change> =
            gone.map(|module| Change { time, name: module.name.clone(), is_gone: true }).collect();
        for name in listed.into_iter().map(|module| module.name) {
            if !known.iter().any(|module| module.name == name && module.is_loaded()) {
                changes.push(Change { time, name, is_gone: false });
            }
        }
        changes
    }

    /// Unmaps, from `time` on, the module `name` if it `is_gone`, and any init code that has been freed.
    /// The kernel may reuse their addresses.
    fn retire(&mut self, name: &str, is_gone: bool, time: Nanos, out: &mut Vec<Record>) {
        let modules = &mut self.survey.modules;
        let gone = modules.extract_if(.., |module| is_gone && module.name == name).flat_map(|module| module.code);
        let gone: Vec<ModuleSection> = gone.filter(|section| !is_init(&section.section)).collect();
        let is_freed = |section: &mut ModuleSection| {
            !modules.iter().any(|module| module.name == section.module && module.is_starting())
        };
        let freed = gone.into_iter().chain(self.init_code.extract_if(.., is_freed));
        out.extend(
            freed.map(|section| Record::RuntimeCode(absent(time, section.address, section.size, "[a module]".into()))),
        );
    }

    /// Copies the code of the module `name` into the stream, now or once it has started. False if it is gone.
    fn capture(&mut self, name: &str, since: Nanos, out: &mut Vec<Record>) -> bool {
        let Survey { core, files, .. } = &self.survey;
        let Some(mut module) = Module::find(name, files) else { return false };
        let was_starting = module.is_starting();
        let functions = if module.file.is_none() { module.functions(core) } else { None };
        let symbols = functions.as_deref().unwrap_or_default();
        module.find_code(&symbols.iter().map(|symbol| Address(symbol.offset.0)).collect::<Vec<_>>(), core);
        let patchable = module.patchable(core);
        let mut records = Vec::new();
        for section in &module.code {
            let copy = || self.copy_section(&module, section, symbols);
            let memory = match (is_init(&section.section), &module.file) {
                (false, _) => copy(),
                // Init code is freed once the module has started, so a copy counts only if it was starting throughout.
                (true, Some(file)) => copy()
                    .filter(|_| was_starting && module.is_starting())
                    .or_else(|| file.rebuild(section, &Placed { module: &module, watch: self })),
                (true, None) => None,
            };
            if let Some((memory, unlisted)) = memory.as_ref().zip(self.unlisted.as_ref()) {
                let is_own = |address| module.code.iter().any(|section| offset_in(section, address).is_some());
                let is_known = |address: Address| unlisted.is_listed(address) || is_own(address.0);
                let highest = unlisted.highest().max(section.address);
                let thunks = thunks_of(section.address, &memory.parts[0].bytes, highest, core, is_known);
                records.extend(thunks.into_iter().map(|thunk| Record::RuntimeCode(thunk.into_code(since))));
            }
            records.push(Record::RuntimeCode(section_code(since, section, memory, &patchable)));
        }
        if !module.is_loaded() {
            return false;
        }
        if was_starting && module.file.is_none() && functions.is_none() {
            self.starting.push((since, name.to_owned()));
            return true;
        }

        out.extend(module.code.iter().cloned().map(Record::Section).chain(records));
        self.init_code.extend(module.code.iter().filter(|section| is_init(&section.section)).cloned());
        module.file = None;
        self.survey.modules.push(module);
        true
    }

    /// `section` as it is in kernel memory. Its symbols come from the module's file, or else from `functions`.
    fn copy_section(&self, module: &Module, section: &ModuleSection, functions: &[Symbol]) -> Option<Memory> {
        let place = |symbol: &Symbol| Some(Symbol { offset: offset_in(section, symbol.offset.0)?, ..symbol.clone() });
        let symbols = match &module.file {
            Some(file) => file.symbols(&section.section),
            None => functions.iter().filter_map(place).collect(),
        };
        Some(Memory { symbols, ..Memory::of(self.survey.core.read(section.address, section.size)?) })
    }
}

fn offset_in(section: &ModuleSection, address: u64) -> Option<FileOffset> {
    address.checked_sub(section.address.0).filter(|&offset| offset < section.size).map(FileOffset)
}

/// `patchable` holds the sites of the whole module.
fn section_code(
    since: Nanos,
    section: &ModuleSection,
    memory: Option<Memory>,
    patchable: &[(Address, Patchable)],
) -> RuntimeCode {
    let object = format!("[{}]", section.module);
    let path = format!("{object} section {}", section.section);
    let Some(mut memory) = memory else { return absent(since, section.address, section.size, path) };
    drop_aliases(&mut memory.symbols);
    memory.parts[0].owner = Some(Owner {
        object,
        section: Some(section.section.clone()),
        build_id: section.build_id,
        address: ObjectAddress(0),
    });
    memory.patchable = patchable.iter().filter_map(|&(site, why)| Some((offset_in(section, site.0)?, why))).collect();
    memory.patchable.sort();
    RuntimeCode::of(since, Pid(0), section.address, path.into(), memory)
}

/// Says that from `since` on, the code at these addresses is not known.
/// When and where `records` load a BPF program.
fn bpf_loads(records: &[Record]) -> impl Iterator<Item = (Nanos, Range<Address>)> {
    records.iter().filter_map(Record::sideband).filter_map(|sideband| match sideband.kind {
        SidebandKind::KernelSymbol { address, length, is_bpf: true, is_gone: false, .. } => {
            Some((sideband.time, address..address.plus(length.into())))
        }
        _ => None,
    })
}

/// A survey that was taken during `records` may have their BPF programs. What had those places before is not known.
pub fn replaced_before(records: &[Record]) -> Vec<Record> {
    let unknown = |place: Range<Address>| absent(Nanos(1), place.start, place.end.0 - place.start.0, "[bpf]".into());
    bpf_loads(records).map(|(_, place)| Record::RuntimeCode(unknown(place))).collect()
}

fn absent(since: Nanos, start: Address, length: u64, path: String) -> RuntimeCode {
    RuntimeCode { since, pid: Pid(0), start, length, path: path.into(), code: None }
}

/// Where a loaded module's sections and the kernel's symbols are, for relocating the module's file.
struct Placed<'a> {
    module: &'a Module,
    watch: &'a KernelWatch,
}

impl Loaded for Placed<'_> {
    fn section(&self, name: &str) -> Option<Address> {
        self.module.address_of(name)
    }

    fn symbol(&self, name: &str) -> Option<Address> {
        let global = || {
            kernel::symbols(&self.watch.survey.kallsyms)
                .filter(|symbol| symbol.is_global)
                .map(|symbol| (symbol.name.to_owned(), symbol.address))
                .collect()
        };
        self.watch.addresses.get_or_init(global).get(name).copied()
    }

    fn bytes(&self, address: Address) -> Option<[u8; 5]> {
        self.watch.survey.core.read(address, 5)?.try_into().ok()
    }
}
