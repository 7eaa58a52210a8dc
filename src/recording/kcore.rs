//! A copy of a kernel on disk, in perf's form: `kcore`, `kallsyms` and `modules`.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, ensure};

use super::destination::create_file;
use crate::code::{Headers, kernel, open_regular};
use crate::privilege;
use crate::stream::bytes::Put;
use crate::stream::{BuildId, KernelCopy, KernelMetadata, Map, Unavailable, Warning};
use crate::units::Address;

const PAGE: usize = 4096;
const CACHE_DIR: &str = "[kernel.kcore]";
pub const NAMES: [&str; 3] = ["kcore", "kallsyms", "modules"];

/// Writes the three files into the new or empty `path` beneath `directory`. Returns their size.
pub fn write(copy: &KernelCopy, directory: impl AsFd, path: &Path) -> io::Result<u64> {
    let mut size = 0;
    for (name, parts) in files(copy)? {
        let mut file = BufWriter::new(create_file(&directory, &path.join(name))?);
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.flush()?;
        size += parts.iter().map(|part| part.len() as u64).sum::<u64>();
    }
    Ok(size)
}

/// The bytes of a file, one part after the other.
type Parts<'a> = Vec<Cow<'a, [u8]>>;

/// The three files, by their names.
pub(super) fn files(copy: &KernelCopy) -> io::Result<[(&'static str, Parts<'_>); 3]> {
    let ranges = [Cow::from(elf_head(copy)?)].into_iter().chain(copy.text.iter().map(|(_, bytes)| bytes.into()));
    let padded = ranges.flat_map(|bytes| {
        let padding = &[0; PAGE][..bytes.len().next_multiple_of(PAGE) - bytes.len()];
        [bytes, padding.into()]
    });
    let whole = |bytes| vec![Cow::from(bytes)];
    Ok([("kallsyms", whole(&copy.kallsyms)), ("modules", whole(&copy.modules)), ("kcore", padded.collect())])
}

/// The start of `kcore`, which is an ELF core file: its header, a program header for our note and for each range of
/// text, and the note. The ranges follow, each from a new page.
fn elf_head(copy: &KernelCopy) -> io::Result<Vec<u8>> {
    const IDENT: &[u8; 16] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0";
    const ET_CORE: u16 = 4;
    const EM_X86_64: u16 = 62;
    const PT_LOAD: u32 = 1;
    const PT_NOTE: u32 = 4;
    const PF_RWX: u32 = 7;
    const EHDR_SIZE: usize = 64;
    const PHDR_SIZE: usize = 56;

    // A note is the sizes of its name and its content, its type, and then the two themselves.
    let lines = Some([&copy.kallsyms, &copy.modules].map(|text| count_lines(text)));
    let json = serde_json::to_vec(&KernelMetadata { lines, ..copy.metadata.clone() })?;
    let mut note = Vec::new();
    note.u32(8).u32(json.len() as u32).u32(1).text(Headers::OWN_NOTE).text(&json);
    note.truncate((20 + json.len()).next_multiple_of(4));

    let count = 1 + copy.text.len();
    let note_offset = EHDR_SIZE + PHDR_SIZE * count;
    let mut head = IDENT.to_vec();
    head.u16(ET_CORE).u16(EM_X86_64).u32(1).u64(0).u64(EHDR_SIZE as u64).u64(0).u32(0);
    head.u16(EHDR_SIZE as u16).u16(PHDR_SIZE as u16).u16(count as u16).put(&[0; 6]);
    // A program header is its type, flags, offset, two addresses, two sizes and alignment.
    head.u32(PT_NOTE).u32(0).u64(note_offset as u64).u64(0).u64(0).u64(note.len() as u64).u64(0).u64(4);
    let mut offset = (note_offset + note.len()).next_multiple_of(PAGE);
    for (address, bytes) in &copy.text {
        let size = bytes.len() as u64;
        head.u32(PT_LOAD).u32(PF_RWX).u64(offset as u64).u64(address.0).u64(0).u64(size).u64(size).u64(PAGE as u64);
        offset += bytes.len().next_multiple_of(PAGE);
    }
    head.put(&note);
    Ok(head)
}

fn open(directory: &Path, name: &str) -> Result<File> {
    open_regular(&directory.join(name)).map_err(|why| match why {
        Unavailable::NotFound => anyhow!(
            "{} has no readable file `{name}`; name a directory that `ptscope kcore save -o DIR` wrote",
            directory.display()
        ),
        _ => anyhow!("{} {why}; {}", directory.join(name).display(), why.remedy()),
    })
}

fn read_text(directory: &Path, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(directory, name)?.read_to_end(&mut bytes)?;
    // A serial console, the usual way out of a small guest, adds carriage returns.
    bytes.retain(|&byte| byte != b'\r');
    Ok(bytes)
}

/// Empty lines do not count, since copying a file as text may add them.
fn count_lines(text: &[u8]) -> usize {
    let ends = memchr::memchr_iter(b'\n', text).chain([text.len()]);
    ends.filter(|&end| text[..end].last().is_some_and(|&byte| byte != b'\n')).count()
}

pub fn read(directory: &Path) -> Result<KernelCopy> {
    let damaged = || anyhow!("{} is damaged; save the kernel again", directory.join("kcore").display());
    let kallsyms = read_text(directory, "kallsyms")?;
    let modules = read_text(directory, "modules")?;
    let file = open(directory, "kcore")?;
    let mut headers = Headers::read(&file).ok_or_else(damaged)?;
    let size = headers.segments.iter().fold(0, |sum: u64, extent| sum.saturating_add(extent.size));
    ensure!(size <= file.metadata()?.len().min(2 << 30), damaged());
    ensure!(
        kernel::reference(&kallsyms).is_some_and(Address::is_kernel),
        "{} shows no addresses; save the kernel as root",
        directory.join("kallsyms").display()
    );
    headers.segments.sort_by_key(|extent| extent.address);
    headers.segments.dedup_by(|later, earlier| earlier.addresses().contains(&later.address));
    let text = headers.segments.iter().map(|extent| Some((Address(extent.address.0), extent.read(&file)?)));
    let mut metadata: KernelMetadata = serde_json::from_slice(&headers.own_note).unwrap_or_default();
    // The last symbol before a cut would lend its name to all code after it.
    let [symbol_lines, module_lines] = metadata.lines.take().unwrap_or_default();
    // perf's copies and our older ones have no count of lines, but a whole `kallsyms` has the end of the text.
    let has_end = kernel::symbols(&kallsyms).any(|symbol| symbol.name == "_etext");
    let cut = |name: &str| anyhow!("{} is cut short; copy it or save the kernel again", directory.join(name).display());
    ensure!(count_lines(&kallsyms) >= symbol_lines && (has_end || symbol_lines != 0), cut("kallsyms"));
    ensure!(count_lines(&modules) >= module_lines, cut("modules"));
    Ok(KernelCopy { kallsyms, modules, text: text.collect::<Option<_>>().ok_or_else(damaged)?, metadata })
}

/// A copy in a build-id cache.
#[derive(Clone, Debug)]
pub struct Saved {
    pub path: PathBuf,
    pub build_id: BuildId,
    pub time: SystemTime,
    /// The address of `_text`.
    pub relocation: Address,
    pub modules: Vec<kernel::Module>,
}

/// The copies in `cache`, the oldest first.
pub fn list(cache: &Path) -> Vec<Saved> {
    let entries = |path: &Path| privilege::entries(path).into_iter().flatten();
    let describe = |path: PathBuf| {
        let build_id = BuildId::from_hex(path.parent()?.file_name()?.to_str()?)?;
        let time = privilege::metadata(&path.join("kcore")).ok()?.modified().ok()?;
        let relocation = kernel::reference(&read_text(&path, "kallsyms").ok()?)?;
        Some(Saved { build_id, time, relocation, modules: kernel::modules(&read_text(&path, "modules").ok()?), path })
    };
    let mut all: Vec<Saved> =
        entries(&cache.join(CACHE_DIR)).flat_map(|builds| entries(&builds)).filter_map(describe).collect();
    all.sort_by_key(|saved| saved.time);
    all
}

/// Where `cache` has the same kernel as `copy`, if it does.
pub fn find_same(copy: &KernelCopy, cache: &Path) -> Option<PathBuf> {
    let modules = kernel::modules(&copy.modules);
    // A copy that perf made has more around the text, such as the data of modules.
    let has_text = |other: KernelCopy| {
        copy.text.iter().all(|(address, bytes)| {
            other.text.iter().any(|(start, all)| {
                all.get(address.0.wrapping_sub(start.0) as usize..).is_some_and(|rest| rest.starts_with(bytes))
            })
        })
    };
    let is_same = |saved: &Saved| {
        Some(saved.build_id) == copy.metadata.build_id
            && Some(saved.relocation) == kernel::reference(&copy.kallsyms)
            && saved.modules == modules
            && read(&saved.path).is_ok_and(has_text)
    };
    list(cache).into_iter().rfind(is_same).map(|saved| saved.path)
}

/// Where in a cache a new copy goes, by the time in UTC to a hundredth of a second.
pub fn new_path(build_id: BuildId) -> PathBuf {
    let time: String = humantime::format_rfc3339_millis(SystemTime::now())
        .to_string()
        .chars()
        .filter(char::is_ascii_digit)
        .take(16)
        .collect();
    [CACHE_DIR, &build_id.to_string(), &time].iter().collect()
}

/// Finds a cached copy for a recording that has none, whose kernel had `maps` and which was written at `recorded`.
/// The warning says which copy was taken, or why the best one does not fit.
pub fn choose(
    caches: &[PathBuf],
    build_id: Option<BuildId>,
    maps: &[Map],
    recorded: SystemTime,
) -> (Option<KernelCopy>, Option<Warning>) {
    let is_kernel = |map: &&Map| map.path.as_os_str().as_encoded_bytes().starts_with(Map::KERNEL.as_bytes());
    let Some(relocation) = maps.iter().find(is_kernel).map(|map| Address(map.offset.0)) else { return (None, None) };
    let is_module = |map: &&Map| {
        !is_kernel(map) && map.path.to_str().is_some_and(|path| path.starts_with('[') || path.contains(".ko"))
    };
    let lacks = |saved: &Saved| {
        maps.iter().filter(is_module).find(|map| saved.modules.iter().all(|module| module.address != map.start))
    };
    let age = |saved: &Saved| recorded.duration_since(saved.time).unwrap_or_else(|later| later.duration());
    let mut copies: Vec<Saved> = caches
        .iter()
        .flat_map(|cache| list(cache))
        .filter(|saved| build_id.is_none_or(|id| id.matches(saved.build_id)))
        .collect();
    copies.sort_by_key(|saved| (saved.relocation != relocation, lacks(saved).is_some(), age(saved)));
    let Some(best) = copies.first() else { return (None, None) };
    if best.relocation != relocation {
        return (None, Some(Warning::kernel_of_another_boot(&best.path, best.relocation, relocation)));
    }
    if let Some(module) = lacks(best) {
        return (None, Some(Warning::kernel_lacks_module(&best.path, module)));
    }
    match read(&best.path) {
        Ok(copy) => (Some(copy), Some(Warning::kernel_from_cache(&best.path, age(best), best.time < recorded))),
        Err(error) => (None, Some(Warning::verbatim(&error.to_string()))),
    }
}
