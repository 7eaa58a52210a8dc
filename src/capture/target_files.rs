//! The files that the target is known to run before it is traced, for `--filter` and for a gate.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::{Found, MappedFiles};
use super::request::Request;
use super::roots::Beneath;
use super::{Scope, synthesize};
use crate::code::{Headers, Library, Object, identify, open_regular};
use crate::privilege::sys::path_of;
use crate::privilege::{Lookup, Opened, Root};
use crate::stream::{Code, Content, Map};

pub const LIBRARY_DIRS: [&str; 4] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"];

#[derive(Clone, Debug)]
pub struct TargetFile {
    /// As the target's mappings give it.
    pub name: PathBuf,
    pub found: Arc<Found>,
}

impl TargetFile {
    /// The file at `path`, which the command line has named. It may be one that only the target can read.
    pub fn at(path: &Path, request: &Request) -> Option<TargetFile> {
        // A whole machine has no one process whose rights would apply, and the broker's are not for a file to use.
        let beneath = |root: &Arc<Root>| {
            let root = if matches!(request.scope, Scope::Cpus(_)) { Root::own().ok()?.into() } else { root.clone() };
            Some(Beneath { root, lookup: Lookup::NamedByFile })
        };
        let ours = open_regular(path).ok().and_then(|file| Opened::of(file).ok());
        let ours = ours.map(|opened| Found { opened, beneath: request.roots.first().and_then(beneath) });
        let found = ours.or_else(|| {
            let path = std::path::absolute(path).ok()?;
            request
                .roots
                .iter()
                .find_map(|root| Some(Found { opened: root.open(&path, Lookup::Named).ok()?, beneath: beneath(root) }))
        })?;
        Some(TargetFile { name: path_of(found.opened.original()).read_link().ok()?, found: found.into() })
    }

    pub fn file(&self) -> &std::fs::File {
        &self.found.opened.file
    }

    pub fn object(&self) -> Option<Arc<Object>> {
        let files = self.found.with_debug_file(&self.name).ok()?;
        let code = Code {
            id: identify(self.file()).ok()?,
            path: self.name.as_path().into(),
            content: Content::Elf(files.into()),
        };
        Some(Library::default().object(&code))
    }
}

/// All that a process has mapped, or a launched command's own and the libraries that it asks for. Each comes once.
pub fn all(request: &Request) -> Vec<TargetFile> {
    let mapped = MappedFiles::new(request.roots.clone());
    let maps = request
        .demand()
        .processes
        .into_iter()
        .flat_map(|pid| synthesize::executable_maps_through(pid, &synthesize::threads_of(pid)));
    let reach = |map: Map| Some(TargetFile { found: mapped.peek(&map)?.into(), name: map.path });
    let program = launched_program(request);
    let libraries = program.as_ref().and_then(|program| libraries_of(program, request)).unwrap_or_default();
    let mut files = Vec::<TargetFile>::new();
    for file in maps.filter(Map::is_file).filter_map(reach).chain(program).chain(libraries) {
        if files.iter().all(|earlier| earlier.name != file.name) {
            files.push(file);
        }
    }
    files
}

pub fn objects(request: &Request) -> Vec<Arc<Object>> {
    all(request).iter().filter_map(TargetFile::object).collect()
}

fn launched_program(request: &Request) -> Option<TargetFile> {
    let program = Path::new(request.command.first()?);
    let path = std::env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
    std::env::split_paths(&path).find_map(|directory| TargetFile::at(&directory.join(program), request))
}

/// Whether the launched command's program is setuid or setgid. One that cannot be read may be.
pub fn is_program_set_id(request: &Request) -> bool {
    launched_program(request)
        .and_then(|program| program.file().metadata().ok())
        .is_none_or(|found| found.mode() & 0o6000 != 0)
}

fn libraries_of(program: &TargetFile, request: &Request) -> Option<Vec<TargetFile>> {
    let needs = Headers::read(program.file())?.needs(program.file())?;
    let origin = program.name.parent()?;
    let own = needs
        .directories
        .iter()
        .map(|path| path.strip_prefix("$ORIGIN").map_or(path.clone(), |rest| origin.join(rest)));
    let mut directories: Vec<PathBuf> =
        std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths).collect();
    directories.extend(own.chain(LIBRARY_DIRS.map(PathBuf::from)));
    let find = |name: &PathBuf| directories.iter().find_map(|directory| TargetFile::at(&directory.join(name), request));
    Some(needs.libraries.iter().filter_map(find).collect())
}
