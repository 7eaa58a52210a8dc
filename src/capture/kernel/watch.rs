//! Captures the modules and BPF programs that are loaded during a recording, while they are there.

use std::cell::OnceCell;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::Survey;
use super::modules::{Module, is_init};
use crate::code::kernel;
use crate::code::module::{Loaded, drop_aliases};
use crate::stream::{
    Cause, Gap, Memory, ModuleSection, Owner, Record, RuntimeCode, Sideband, SidebandKind, Symbol, printable,
};
use crate::units::{Address, FileOffset, Nanos, ObjectAddress, Pid};

/// How often /proc/modules is read where no tracepoint announces changes.
const POLL_PERIOD: Nanos = Nanos(100_000_000);

#[derive(Debug)]
pub struct KernelWatch {
    survey: Survey,
    has_events: bool,
    /// The loads and frees of this round.
    events: Vec<(Nanos, String, bool)>,
    last_poll: Option<Nanos>,
    /// Modules whose symbols cannot be read until they have started, with their times of loading.
    starting: Vec<(Nanos, String)>,
    /// The init code that the stream has, by module.
    init_code: Vec<ModuleSection>,
    addresses: OnceCell<FxHashMap<String, Address>>,
}

impl KernelWatch {
    pub fn new(survey: Survey, has_events: bool) -> KernelWatch {
        let (events, starting, init_code, addresses) = Default::default();
        KernelWatch { survey, has_events, events, last_poll: None, starting, init_code, addresses }
    }

    pub fn observe(&mut self, sideband: &Sideband, out: &mut Vec<Record>) {
        match sideband.kind {
            SidebandKind::Module { ref name, is_gone } => {
                let loader = PathBuf::from(format!("/proc/{}", sideband.thread.pid));
                if let Some((command_line, directory)) =
                    std::fs::read(loader.join("cmdline")).ok().zip(loader.join("cwd").read_link().ok())
                {
                    self.survey.files.mention(&command_line, &directory);
                }
                self.events.push((sideband.time, printable(name), is_gone));
            }
            SidebandKind::KernelSymbol { address, length, is_bpf: true, is_gone: false, ref name } => {
                let (name, bytes) = (printable(name), self.survey.core.read(address, length.into()));
                out.push(Record::RuntimeCode(match bytes.filter(|bytes| !matches!(bytes[..], [] | [0 | 0xcc, ..])) {
                    Some(bytes) => {
                        RuntimeCode::of(sideband.time, Pid(0), address, "[bpf]".into(), Memory::named(bytes, name))
                    }
                    None => absent(sideband.time, address, length.into(), format!("[bpf] {name}")),
                }));
            }
            _ => {}
        }
    }

    /// A round has ended, at `now`.
    pub fn update(&mut self, now: Nanos, out: &mut Vec<Record>) {
        let mut events = std::mem::take(&mut self.events);
        // The first look finds what changed while the kernel was being surveyed.
        if self.last_poll.is_none_or(|last| !self.has_events && last + POLL_PERIOD <= now) {
            let (since, listed) = (
                self.last_poll.replace(now).unwrap_or_default(),
                kernel::modules(&std::fs::read("/proc/modules").unwrap_or_default()),
            );
            let (known, mut found) = (&self.survey.modules, Vec::new());
            found.extend(
                known.iter().filter(|module| !module.is_loaded()).map(|module| (since, module.name.clone(), true)),
            );
            let is_new = |name: &String| !known.iter().any(|module| module.name == *name && module.is_loaded());
            found.extend(listed.into_iter().map(|module| module.name).filter(is_new).map(|name| (since, name, false)));
            found.retain(|(_, name, is_gone)| !events.iter().any(|(_, other, gone)| (other, gone) == (name, is_gone)));
            events.extend(found);
        }
        events.sort_by_key(|&(time, ..)| time);
        for (since, name) in std::mem::take(&mut self.starting) {
            self.capture(&name, since, out);
        }
        for (index, (time, name, is_gone)) in events.iter().enumerate() {
            self.retire(name, *is_gone, *time, out);
            let is_brief = events[index + 1..].iter().any(|(_, other, is_gone)| other == name && *is_gone);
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

    /// From `time` on, the addresses of a module that is gone, and of init code that has been freed, may be another's.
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

    /// False if it is gone.
    fn capture(&mut self, name: &str, since: Nanos, out: &mut Vec<Record>) -> bool {
        let (Survey { core, files, .. }, mut records) = (&self.survey, Vec::new());
        let Some(mut module) = Module::find(name, files) else { return false };
        let was_starting = module.is_starting();
        let functions = module.file.is_none().then(|| module.functions(core)).flatten();
        module.find_code(&functions.iter().flatten().map(|symbol| Address(symbol.offset.0)).collect::<Vec<_>>(), core);
        let patchable = module.patchable(core);
        for section in &module.code {
            let within = |address: u64| {
                address.checked_sub(section.address.0).filter(|&offset| offset < section.size).map(FileOffset)
            };
            let copy = || {
                let own = || {
                    functions
                        .iter()
                        .flatten()
                        .filter_map(|symbol| Some(Symbol { offset: within(symbol.offset.0)?, ..symbol.clone() }))
                        .collect()
                };
                let symbols = module.file.as_ref().map_or_else(own, |file| file.symbols(&section.section));
                Some(Memory { symbols, ..Memory::of(core.read(section.address, section.size)?) })
            };
            let rebuilt = || module.file.as_ref()?.rebuild(section, &Placed { module: &module, watch: self });
            let memory = match is_init(&section.section) {
                true => {
                    copy().filter(|_| was_starting && module.file.is_some() && module.is_starting()).or_else(rebuilt)
                }
                false => copy(),
            };
            let path = format!("[{name}] section {}", section.section);
            records.push(Record::RuntimeCode(match memory {
                Some(mut memory) => {
                    drop_aliases(&mut memory.symbols);
                    let (object, name) = (format!("[{name}]"), Some(section.section.clone()));
                    memory.parts[0].owner =
                        Some(Owner { object, section: name, build_id: section.build_id, address: ObjectAddress(0) });
                    memory.patchable =
                        patchable.iter().filter_map(|&(site, why)| Some((within(site.0)?, why))).collect();
                    memory.patchable.sort();
                    RuntimeCode::of(since, Pid(0), section.address, path.into(), memory)
                }
                None => absent(since, section.address, section.size, path),
            }));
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
}

fn absent(since: Nanos, start: Address, length: u64, path: String) -> RuntimeCode {
    RuntimeCode { since, pid: Pid(0), start, length, path: path.into(), code: None }
}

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
