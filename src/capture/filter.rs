//! Turns the names of functions and objects into the processor's address filters.

use std::ffi::CString;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};

use super::sys::{self, PerfEvent};
use super::{Request, Scope, User, synthesize};
use crate::code::{
    Absence, Function, Headers, Library, Name, Object, Pattern, find_cached_debug_file, find_debug_file, identify,
    kernel, open_regular,
};
use crate::pt::config::{Caps, Filter};
use crate::stream::{Code, Map};
use crate::units::{FileOffset, Pid, Thread};

const LIBRARY_DIRS: [&str; 4] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"];

/// `--filter` has named neither a file nor a function.
#[derive(Debug, thiserror::Error)]
#[error("--filter {} is no function of the target and no executable file", pattern.text)]
pub struct NoSuchFilter {
    pub pattern: Pattern,
    pub absence: Absence,
}

/// A range of code that a name stands for.
struct Wanted {
    filter: Filter,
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
    /// An implementation of an IFUNC that this processor does not use.
    Unused,
}

/// What the user should know of the filters goes into `notes`.
pub fn resolve(request: &Request, caps: &Caps, notes: &mut Vec<String>) -> Result<Vec<Filter>> {
    let files = if request.filters.is_empty() { Vec::new() } else { target_files(request) };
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
    if ranges.len() > available {
        let clones = ranges.extract_if(.., |range| range.need == Need::Clone);
        notes.extend(clones.map(|clone| format!("{} is not traced, for lack of address filters", clone.function)));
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
    Ok(ranges.into_iter().map(|range| range.filter).collect())
}

/// The files that the target is known to run: all that a process has mapped, or a launched command's own and the
/// libraries that it asks for.
fn target_files(request: &Request) -> Vec<PathBuf> {
    let maps = request.demand().processes.into_iter().flat_map(|pid| synthesize::executable_maps(Thread::leader(pid)));
    let mut files: Vec<PathBuf> = maps.filter(Map::is_file).map(|map| map.path).collect();
    if let Some(program) = request.command.first().map(Path::new) {
        let path = std::env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
        let found = std::env::split_paths(&path).map(|directory| directory.join(program)).find(|path| path.is_file());
        let libraries = found.as_deref().and_then(libraries_of).unwrap_or_default();
        files.extend(found.into_iter().chain(libraries));
    }
    files.dedup();
    files
}

fn libraries_of(program: &Path) -> Option<Vec<PathBuf>> {
    let file = open_regular(program).ok()?;
    let needs = Headers::read(&file)?.needs(&file)?;
    let origin = program.canonicalize().ok()?.parent()?.to_owned();
    let own = needs
        .directories
        .iter()
        .map(|path| path.strip_prefix("$ORIGIN").map_or(path.clone(), |rest| origin.join(rest)));
    let mut directories: Vec<PathBuf> =
        std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths).collect();
    directories.extend(own.chain(LIBRARY_DIRS.map(PathBuf::from)));
    let find = |name: &PathBuf| directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file());
    Some(needs.libraries.iter().filter_map(find).collect())
}

/// `name` is FUNCTION, OBJECT or FUNCTION@OBJECT.
fn resolve_one(name: &str, files: &[PathBuf], request: &Request) -> Result<Vec<Wanted>> {
    let find_file = |name: &str| {
        let known = files.iter().filter(|file| file.ends_with(name)).cloned();
        known
            .chain([name.into()])
            .chain(LIBRARY_DIRS.map(|directory| Path::new(directory).join(name)))
            .find(|path| path.is_file())
    };
    let (pattern, files) = match name.rsplit_once('@').and_then(|(function, file)| Some((function, find_file(file)?))) {
        Some((function, file)) => (Pattern::from(function), vec![file]),
        None => (Pattern::from(name), files.to_vec()),
    };
    let objects: Vec<Arc<Object>> = files.iter().filter_map(|path| open_object(path)).collect();
    let mut found = objects.iter().map(|object| in_object(object, &pattern)).find(|ranges| !ranges.is_empty());
    found = found.or_else(|| whole_file(&find_file(name)?));
    found = found.or_else(|| request.kernel.then(|| in_kernel(&pattern)).flatten());
    let mut ranges = found.ok_or_else(|| NoSuchFilter { absence: Absence::of(&pattern, &objects), pattern })?;
    // A function that is there only as its clones needs them all.
    if ranges.iter().all(|range| range.need != Need::Named) {
        ranges.iter_mut().for_each(|range| range.need = Need::Named);
    }
    Ok(ranges)
}

fn open_object(path: &Path) -> Option<Arc<Object>> {
    let path = path.canonicalize().ok()?;
    let file = open_regular(&path).ok()?;
    let debug = find_debug_file(&file, &path, &["/".into()]).ok()?;
    let debug = debug.or_else(|| find_cached_debug_file(&file, &User::debuginfod_caches()).ok()?);
    let code = Code::of_elf(identify(&file).ok()?, &path, file.into(), debug.map(|debug| debug.file.into()));
    Some(Library::default().object(&code))
}

fn whole_file(path: &Path) -> Option<Vec<Wanted>> {
    let path = path.canonicalize().ok()?;
    let range = |range| Wanted {
        filter: Filter { path: Some(path.clone()), range },
        need: Need::Named,
        function: String::new(),
        note: None,
    };
    let segments = Headers::read(&open_regular(&path).ok()?)?.segments;
    Some(segments.iter().map(|extent| range(extent.offset.0..extent.offset.0 + extent.size)).collect())
}

/// A cold part is left out, unless it is asked for by its own name.
fn in_object(object: &Object, pattern: &Pattern) -> Vec<Wanted> {
    let chosen = own_choice(&object.path, &pattern.text);
    let range = |(function, offsets): (Function, Range<FileOffset>)| {
        let is_whole = pattern.is_whole_name_of(&function.name);
        let need = match chosen {
            Some(chosen) if chosen == offsets.start.0 => Need::Named,
            Some(_) => Need::Unused,
            None if is_whole => Need::Named,
            None => Need::Clone,
        };
        let filter = Filter { path: Some(object.path.to_path_buf()), range: offsets.start.0..offsets.end.0 };
        (is_whole || !function.is_cold_part).then(|| Wanted {
            filter,
            need,
            function: function.label(),
            note: function.note(),
        })
    };
    object.search(pattern).into_iter().filter_map(range).collect()
}

/// If ptscope has the library at `path` loaded too: the offset of the code that `symbol` leads to on this processor.
fn own_choice(path: &Path, symbol: &str) -> Option<u64> {
    let address = sys::own_symbol(&CString::new(symbol).ok()?)?;
    let ours = synthesize::executable_maps(Thread::leader(Pid(std::process::id())));
    let map = ours.iter().find(|map| map.path == path && (map.start..map.start.plus(map.length)).contains(&address))?;
    Some(map.offset.0 + (address.0 - map.start.0))
}

fn in_kernel(pattern: &Pattern) -> Option<Vec<Wanted>> {
    let kallsyms = std::fs::read("/proc/kallsyms").ok()?;
    let mut symbols: Vec<_> = kernel::symbols(&kallsyms).collect();
    symbols.sort_by_key(|symbol| symbol.address);
    let mut ranges = Vec::<Wanted>::new();
    for symbol in symbols.iter().filter(|symbol| symbol.is_code) {
        let name = Name::of_symbol(symbol.name.as_bytes());
        let is_whole = pattern.is_whole_name_of(&name);
        let end = || symbols.get(symbols.partition_point(|other| other.address <= symbol.address));
        if (is_whole || (pattern.matches_name(&name) && !name.text.contains(".cold")))
            && let Some(end) = end()
        {
            // Several static functions can have one name.
            let is_first = is_whole && ranges.iter().all(|range| range.need != Need::Named);
            ranges.push(Wanted {
                filter: Filter { path: None, range: symbol.address.0..end.address.0 },
                need: if is_first { Need::Named } else { Need::Clone },
                function: format!("{} at {}", name.text, symbol.address),
                note: None,
            });
        }
    }
    Some(ranges).filter(|ranges| !ranges.is_empty())
}

pub fn apply<'a>(filters: &[Filter], mut traces: impl Iterator<Item = &'a PerfEvent>) -> Result<()> {
    if filters.is_empty() {
        return Ok(());
    }
    // The kernel's notation cannot quote a space or a comma, so files are named by descriptor.
    let files: Vec<_> = filters.iter().map(|filter| open_regular(filter.path.as_ref()?).ok()).collect();
    let by_descriptor = filters.iter().zip(&files).map(|(filter, file)| Filter {
        path: file.as_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()).into()),
        range: filter.range.clone(),
    });
    let text = CString::new(Filter::notation(&by_descriptor.collect::<Vec<_>>()))?;
    traces
        .try_for_each(|trace| trace.set_filter(&text))
        .map_err(|errno| anyhow!("the kernel refused `{}` ({errno}); leave out --filter", Filter::notation(filters)))
}
