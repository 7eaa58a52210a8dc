//! Turns the names of functions and objects into the processor's address filters.

use std::ffi::CString;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};

use super::files::MappedFiles;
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

/// A file as the target knows it, and as we can open it. The two differ in a container.
#[derive(Clone, Debug, PartialEq, Eq)]
struct TargetFile {
    name: PathBuf,
    ours: PathBuf,
}

impl TargetFile {
    fn plain(path: PathBuf) -> Option<TargetFile> {
        let name = path.canonicalize().ok().filter(|path| path.is_file())?;
        Some(TargetFile { ours: name.clone(), name })
    }
}

/// A filter, with the path by which we can open its file.
#[derive(Debug)]
pub struct Located {
    pub filter: Filter,
    file: Option<PathBuf>,
}

/// A range of code that a name stands for.
struct Wanted {
    filter: Filter,
    file: Option<PathBuf>,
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
pub fn resolve(request: &Request, caps: &Caps, notes: &mut Vec<String>) -> Result<Vec<Located>> {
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
    let is_in_overlay =
        |path: &PathBuf| statfs(path).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    if ranges.iter().filter_map(|range| range.file.as_ref()).any(is_in_overlay) {
        notes.push("--filter names a file on overlayfs, which Linux before 6.18 may not match; if nothing is traced, leave it out".into());
    }
    Ok(ranges.into_iter().map(|Wanted { filter, file, .. }| Located { filter, file }).collect())
}

/// The files that the target is known to run: all that a process has mapped, or a launched command's own and the
/// libraries that it asks for.
fn target_files(request: &Request) -> Vec<TargetFile> {
    let maps = request.demand().processes.into_iter().flat_map(|pid| synthesize::executable_maps(Thread::leader(pid)));
    let reach = |map: Map| Some(TargetFile { ours: MappedFiles::peek(&map)?.path, name: map.path });
    let mut files: Vec<TargetFile> = maps.filter(Map::is_file).filter_map(reach).collect();
    if let Some(program) = launched_program(request) {
        let libraries = libraries_of(&program).unwrap_or_default();
        files.extend([program].into_iter().chain(libraries).filter_map(TargetFile::plain));
    }
    files.dedup_by(|a, b| a.name == b.name);
    files
}

pub fn target_objects(request: &Request) -> Vec<Arc<Object>> {
    let mut files = target_files(request);
    files.sort_by(|a, b| a.name.cmp(&b.name));
    files.dedup_by(|a, b| a.name == b.name);
    files.iter().filter_map(open_object).collect()
}

pub fn launched_program(request: &Request) -> Option<PathBuf> {
    let program = Path::new(request.command.first()?);
    let path = std::env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
    std::env::split_paths(&path).map(|directory| directory.join(program)).find(|path| path.is_file())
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
fn resolve_one(name: &str, files: &[TargetFile], request: &Request) -> Result<Vec<Wanted>> {
    let find_file = |name: &str| {
        let known = files.iter().find(|file| file.name.ends_with(name)).cloned();
        let mut places = [name.into()].into_iter().chain(LIBRARY_DIRS.map(|directory| Path::new(directory).join(name)));
        // After a chroot, /proc names a file by its path outside.
        let inside = || files.iter().find(|file| name.strip_prefix('/').is_some_and(|rest| file.name.ends_with(rest)));
        known.or_else(|| inside().cloned()).or_else(|| places.find_map(TargetFile::plain))
    };
    let (pattern, files) = match name.rsplit_once('@').and_then(|(function, file)| Some((function, find_file(file)?))) {
        Some((function, file)) => (Pattern::from(function), vec![file]),
        None => (Pattern::from(name), files.to_vec()),
    };
    let (files, objects): (Vec<_>, Vec<_>) = files.iter().filter_map(|file| Some((file, open_object(file)?))).unzip();
    let mut by_object = files.iter().zip(&objects).map(|(file, object)| in_object(object, file, &pattern));
    let mut found = by_object.find(|ranges| !ranges.is_empty());
    found = found.or_else(|| whole_file(&find_file(name)?));
    found = found.or_else(|| request.kernel.then(|| in_kernel(&pattern)).flatten());
    let mut ranges = found.ok_or_else(|| NoSuchFilter { absence: Absence::of(&pattern, &objects), pattern })?;
    // A function that is there only as its clones needs them all.
    if ranges.iter().all(|range| range.need != Need::Named) {
        ranges.iter_mut().for_each(|range| range.need = Need::Named);
    }
    Ok(ranges)
}

fn open_object(TargetFile { name: path, ours }: &TargetFile) -> Option<Arc<Object>> {
    let file = open_regular(ours).ok()?;
    let debug = find_debug_file(&file, path, &["/".into()]).ok()?;
    let debug = debug.or_else(|| find_cached_debug_file(&file, &User::debuginfod_caches()).ok()?);
    let code = Code::of_elf(identify(&file).ok()?, path, file.into(), debug.map(|debug| debug.file.into()));
    Some(Library::default().object(&code))
}

fn whole_file(TargetFile { name, ours }: &TargetFile) -> Option<Vec<Wanted>> {
    let range = |range| Wanted {
        filter: Filter { path: Some(name.clone()), range },
        file: Some(ours.clone()),
        need: Need::Named,
        function: String::new(),
        note: None,
    };
    let segments = Headers::read(&open_regular(ours).ok()?)?.segments;
    Some(segments.iter().map(|extent| range(extent.offset.0..extent.offset.0 + extent.size)).collect())
}

/// A cold part is left out, unless it is asked for by its own name.
fn in_object(object: &Object, file: &TargetFile, pattern: &Pattern) -> Vec<Wanted> {
    let chosen = own_choice(&file.ours, &pattern.text);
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
            file: Some(file.ours.clone()),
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
    let map = ours.iter().find(|map| (map.start..map.start.plus(map.length)).contains(&address))?;
    let build = |path: &Path| identify(&open_regular(path).ok()?).ok();
    build(path).filter(|&wanted| Some(wanted) == build(&map.path))?;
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
                file: None,
                need: if is_first { Need::Named } else { Need::Clone },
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
    let files: Vec<_> = located.iter().map(|each| open_regular(each.file.as_ref()?).ok()).collect();
    let by_descriptor = filters.iter().zip(&files).map(|(filter, file)| Filter {
        path: file.as_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()).into()),
        range: filter.range.clone(),
    });
    let text = CString::new(Filter::notation(&by_descriptor.collect::<Vec<_>>()))?;
    traces
        .try_for_each(|trace| trace.set_filter(&text))
        .map_err(|errno| anyhow!("the kernel refused `{}` ({errno}); leave out --filter", Filter::notation(filters)))
}
