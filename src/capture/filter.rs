//! Turns the names of functions and objects into the processor's address filters.

use std::ffi::CString;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};

use super::kernel::read_kernel_file;
use super::request::Request;
use super::sys::{self, PerfEvent};
use super::target_files::{self, LIBRARY_DIRS, TargetFile};
use super::{Scope, synthesize};
use crate::code::{Absence, Function, Headers, Name, Object, Pattern, identify, kernel, open_regular};
use crate::privilege::KernelFile;
use crate::privilege::sys::path_of;
use crate::pt::config::{Caps, Filter};
use crate::units::{FileOffset, Pid, Thread};

/// `--filter` has named neither a file nor a function.
#[derive(Debug, thiserror::Error)]
#[error("--filter {} is no function of the target and no executable file", pattern.text)]
pub struct NoSuchFilter {
    pub pattern: Pattern,
    pub absence: Absence,
}

/// A filter, with its file.
#[derive(Debug)]
pub struct Located {
    pub filter: Filter,
    file: Option<TargetFile>,
}

/// A range of code that a name stands for.
struct Wanted {
    filter: Filter,
    file: Option<TargetFile>,
    /// It can be left out if the processor has too few filters.
    need: Need,
    function: String,
    note: Option<String>,
}

/// The most needed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Named,
    /// A compiler's clone of a function that is there under its own name too.
    Clone,
    /// What the compiler has split off a function, since it expects that not to run.
    ColdPart,
    /// An implementation of an IFUNC that this processor does not use.
    Unused,
}

/// What the user should know of the filters goes into `notes`.
pub fn resolve(request: &Request, caps: &Caps, notes: &mut Vec<String>) -> Result<Vec<Located>> {
    let files = if request.filters.is_empty() { Vec::new() } else { target_files::all(request) };
    let mut ranges = Vec::new();
    for name in &request.filters {
        for range in resolve_one(name, &files, request)? {
            ranges.retain(|other: &Wanted| other.filter != range.filter);
            ranges.push(range);
        }
    }
    let available = caps.get("num_address_ranges") as usize;
    ensure!(ranges.is_empty() || available != 0, "this processor has no address filters; leave out --filter");
    if ranges.len() > available {
        ranges.retain(|range| range.need != Need::Unused);
    }
    for need in [Need::ColdPart, Need::Clone] {
        if ranges.len() > available {
            let dropped = ranges.extract_if(.., |range| range.need == need);
            notes.extend(dropped.map(|range| format!("{} is not traced, for lack of address filters", range.function)));
        }
    }
    ensure!(
        ranges.len() <= available,
        "--filter names {} ranges of code, and this processor has {available} address filters; name fewer, or a whole object",
        ranges.len()
    );
    ensure!(
        !matches!(request.scope, Scope::Cpus(_)) || ranges.iter().all(|range| range.filter.path.is_none()),
        "with -a or -C only the kernel's functions can be filtered; name the process with -p instead"
    );
    notes.extend(ranges.iter().filter(|range| range.need != Need::Unused).filter_map(|range| range.note.clone()));
    let is_in_overlay =
        |file: &TargetFile| fstatfs(file.file()).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    if ranges.iter().filter_map(|range| range.file.as_ref()).any(is_in_overlay) {
        notes.push("--filter names a file on overlayfs, which Linux before 6.18 may not match; if nothing is traced, leave it out".into());
    }
    Ok(ranges.into_iter().map(|Wanted { filter, file, .. }| Located { filter, file }).collect())
}

/// `name` is FUNCTION, OBJECT or FUNCTION@OBJECT.
fn resolve_one(name: &str, files: &[TargetFile], request: &Request) -> Result<Vec<Wanted>> {
    let find_file = |name: &str| {
        let known = files.iter().find(|file| file.name.ends_with(name)).cloned();
        let mut places = [name.into()].into_iter().chain(LIBRARY_DIRS.map(|directory| Path::new(directory).join(name)));
        // After a chroot, /proc names a file by its path outside.
        let inside = || files.iter().find(|file| name.strip_prefix('/').is_some_and(|rest| file.name.ends_with(rest)));
        known.or_else(|| inside().cloned()).or_else(|| places.find_map(|place| TargetFile::at(&place, request)))
    };
    let (pattern, files) = match name.rsplit_once('@').and_then(|(function, file)| Some((function, find_file(file)?))) {
        Some((function, file)) => (Pattern::from(function), vec![file]),
        None => (Pattern::from(name), files.to_vec()),
    };
    let (files, objects): (Vec<_>, Vec<_>) = files.iter().filter_map(|file| Some((file, file.object()?))).unzip();
    let mut by_object = files.iter().zip(&objects).map(|(file, object)| in_object(object, file, &pattern));
    let mut found = by_object.find(|ranges| !ranges.is_empty());
    found = found.or_else(|| whole_file(&find_file(name)?));
    found = found.or_else(|| request.kernel.then(|| in_kernel(&pattern)).flatten());
    let mut ranges = found.ok_or_else(|| NoSuchFilter { absence: Absence::of(&pattern, &objects), pattern })?;
    // A function that is there only as its clones needs them all.
    if ranges.iter().all(|range| range.need != Need::Named) {
        ranges.iter_mut().filter(|range| range.need != Need::ColdPart).for_each(|range| range.need = Need::Named);
    }
    Ok(ranges)
}

fn whole_file(file: &TargetFile) -> Option<Vec<Wanted>> {
    let range = |range| Wanted {
        filter: Filter { path: Some(file.name.clone()), range },
        file: Some(file.clone()),
        need: Need::Named,
        function: String::new(),
        note: None,
    };
    let segments = Headers::read(file.file())?.segments;
    Some(segments.iter().map(|extent| range(extent.offset.0..extent.offset.0 + extent.size)).collect())
}

fn in_object(object: &Object, file: &TargetFile, pattern: &Pattern) -> Vec<Wanted> {
    let chosen = own_choice(file, &pattern.text);
    let range = |(function, offsets): (Function, Range<FileOffset>)| {
        let is_whole = pattern.is_whole_name_of(&function.name);
        let need = match chosen {
            Some(chosen) if chosen == offsets.start.0 => Need::Named,
            Some(_) => Need::Unused,
            None if is_whole => Need::Named,
            None if function.is_cold_part => Need::ColdPart,
            None => Need::Clone,
        };
        let filter = Filter { path: Some(object.path.to_path_buf()), range: offsets.start.0..offsets.end.0 };
        Wanted { filter, file: Some(file.clone()), need, function: function.label(), note: function.note() }
    };
    object.search(pattern).into_iter().map(range).collect()
}

/// If ptscope has the library `file` loaded too: the offset of the code that `symbol` leads to on this processor.
fn own_choice(file: &TargetFile, symbol: &str) -> Option<u64> {
    let address = sys::own_symbol(&CString::new(symbol).ok()?)?;
    let ours = synthesize::executable_maps(Thread::leader(Pid(std::process::id())));
    let map = ours.iter().find(|map| (map.start..map.start.plus(map.length)).contains(&address))?;
    identify(file.file())
        .ok()
        .filter(|&wanted| open_regular(&map.path).and_then(|ours| identify(&ours)) == Ok(wanted))?;
    Some(map.offset.0 + (address.0 - map.start.0))
}

fn in_kernel(pattern: &Pattern) -> Option<Vec<Wanted>> {
    let kallsyms = read_kernel_file(KernelFile::Kallsyms);
    let mut symbols: Vec<_> = kernel::symbols(&kallsyms).collect();
    symbols.sort_by_key(|symbol| symbol.address);
    let mut ranges = Vec::<Wanted>::new();
    for symbol in symbols.iter().filter(|symbol| symbol.is_code) {
        let name = Name::of_symbol(symbol.name.as_bytes());
        let is_whole = pattern.is_whole_name_of(&name);
        let end = || symbols.get(symbols.partition_point(|other| other.address <= symbol.address));
        if (is_whole || pattern.matches_name(&name))
            && let Some(end) = end()
        {
            // Several static functions can have one name.
            let is_first = is_whole && ranges.iter().all(|range| range.need != Need::Named);
            ranges.push(Wanted {
                filter: Filter { path: None, range: symbol.address.0..end.address.0 },
                file: None,
                need: match is_first {
                    true => Need::Named,
                    false if name.text.contains(".cold") => Need::ColdPart,
                    false => Need::Clone,
                },
                function: format!("{} at {}", name.text, symbol.address),
                note: None,
            });
        }
    }
    Some(ranges).filter(|ranges| !ranges.is_empty())
}

pub fn apply<'a>(located: &[Located], mut traces: impl Iterator<Item = &'a PerfEvent>) -> Result<()> {
    let filters: &[Filter] = &located.iter().map(|each| each.filter.clone()).collect::<Vec<_>>();
    if filters.is_empty() {
        return Ok(());
    }
    // The kernel's notation cannot quote a space or a comma, so files are named by descriptor.
    let by_descriptor = located.iter().map(|Located { filter, file }| Filter {
        path: file.as_ref().map(|file| path_of(file.found.opened.original())),
        range: filter.range.clone(),
    });
    let text = CString::new(Filter::notation(&by_descriptor.collect::<Vec<_>>()))?;
    traces
        .try_for_each(|trace| trace.set_filter(&text))
        .map_err(|errno| anyhow!("the kernel refused `{}` ({errno}); leave out --filter", Filter::notation(filters)))
}
