//! Turns the names of functions and objects into the processor's address filters.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::sys::PerfEvent;
use super::{Request, Scope, synthesize};
use crate::code::{Headers, Library, Pattern, find_debug_file, identify, kernel, open_regular};
use crate::pt::config::{Caps, Filter};
use crate::stream::{Code, Map};
use crate::units::Thread;

const LIBRARY_DIRS: [&str; 4] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"];

pub fn resolve(request: &Request, caps: &Caps) -> Result<Vec<Filter>> {
    let filters = request.filters.iter().map(|name| resolve_one(name, request)).collect::<Result<Vec<_>>>()?.concat();
    let available = caps.get("num_address_ranges") as usize;
    ensure!(filters.is_empty() || available != 0, "this processor has no address filters; leave out --filter");
    ensure!(
        filters.len() <= available,
        "--filter names {} ranges of code, and this processor has {available} address filters; name fewer, or a whole object",
        filters.len()
    );
    ensure!(
        !matches!(request.scope, Scope::Cpus(_)) || filters.iter().all(|filter| filter.path.is_none()),
        "with -a or -C only the kernel's functions can be filtered; name the process with -p instead"
    );
    Ok(filters)
}

/// The files that the target is known to run: a launched command's own, or all that a process has mapped.
fn target_files(request: &Request) -> Vec<PathBuf> {
    let maps = request.demand().processes.into_iter().flat_map(|pid| synthesize::executable_maps(Thread::leader(pid)));
    let mut files: Vec<PathBuf> = maps.filter(Map::is_file).map(|map| map.path).collect();
    if let Some(program) = request.command.first().map(Path::new) {
        let path = std::env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
        files.extend(std::env::split_paths(&path).map(|directory| directory.join(program)).find(|path| path.is_file()));
    }
    files.dedup();
    files
}

/// `name` is FUNCTION, OBJECT or FUNCTION@OBJECT.
fn resolve_one(name: &str, request: &Request) -> Result<Vec<Filter>> {
    let files = target_files(request);
    let object = |name: &str| {
        let known = files.iter().filter(|file| file.ends_with(name)).cloned();
        known
            .chain([name.into()])
            .chain(LIBRARY_DIRS.map(|directory| Path::new(directory).join(name)))
            .find(|path| path.is_file())
    };
    let in_function =
        |function: &str, file: &PathBuf| ranges(file, Some(&Pattern::from(function))).filter(|found| !found.is_empty());
    let found = match name.rsplit_once('@').and_then(|(function, file)| Some((function, object(file)?))) {
        Some((function, file)) => in_function(function, &file),
        None => files.iter().find_map(|file| in_function(name, file)).or_else(|| ranges(&object(name)?, None)),
    };
    found.or_else(|| request.kernel.then(|| in_kernel(name)).flatten()).with_context(|| {
        format!("--filter {name} is no function of the target and no executable file; for a function in a library, write {name}@LIBRARY")
    })
}

/// Filters for the functions in `path` that `pattern` names. Without a pattern, for all of its code.
fn ranges(path: &Path, pattern: Option<&Pattern>) -> Option<Vec<Filter>> {
    let path = path.canonicalize().ok()?;
    let file = open_regular(&path).ok()?;
    let filter = |start: u64, end: u64| Filter { path: Some(path.clone()), range: start..end };
    let Some(pattern) = pattern else {
        return Some(
            Headers::read(&file)?
                .segments
                .iter()
                .map(|extent| filter(extent.offset.0, extent.offset.0 + extent.size))
                .collect(),
        );
    };
    let debug = find_debug_file(&file, &path, &["/".into()]).ok()?.map(|debug| debug.file.into());
    let code = Code::of_elf(identify(&file).ok()?, &path, file.into(), debug);
    let object = Library::default().object(&code);
    Some(object.search(pattern).into_iter().map(|range| filter(range.start.0, range.end.0)).collect())
}

fn in_kernel(name: &str) -> Option<Vec<Filter>> {
    let kallsyms = std::fs::read("/proc/kallsyms").ok()?;
    let start = kernel::symbols(&kallsyms).find(|symbol| symbol.is_code && symbol.name == name)?.address;
    let end = kernel::symbols(&kallsyms).map(|symbol| symbol.address).filter(|&address| address > start).min()?;
    Some(vec![Filter { path: None, range: start.0..end.0 }])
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
