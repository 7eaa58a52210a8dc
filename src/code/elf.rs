//! Reads the few parts of an ELF file that decoding needs. Files are read and never mapped,
//! because their owner could truncate them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, Rel, Rela, SectionHeader, Sym};
use object::read::{ReadCache, ReadCacheOps};
use object::{FileKind, LittleEndian, Pod};

use crate::stream::BuildId;
use crate::stream::bytes::Fields;
use crate::units::{FileOffset, ObjectAddress};
use crate::x86::Mode;

type Elf32 = FileHeader32<LittleEndian>;
type Elf64 = FileHeader64<LittleEndian>;
const LE: LittleEndian = LittleEndian;
/// `ZLIB`, and the size of the unpacked bytes.
const ZDEBUG_HEADER: usize = 12;

/// A range of the file and where it is loaded.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub offset: FileOffset,
    pub address: ObjectAddress,
    pub size: u64,
}

impl Extent {
    pub fn addresses(self) -> Range<ObjectAddress> {
        self.address..ObjectAddress(self.address.0.saturating_add(self.size))
    }

    /// `None` if the file is shorter than its headers claim.
    pub fn read(self, file: &File) -> Option<Vec<u8>> {
        if self.offset.0.checked_add(self.size)? > file.metadata().ok()?.len() {
            return None;
        }
        let mut bytes = vec![0; self.size as usize];
        file.read_exact_at(&mut bytes, self.offset.0).ok().map(|()| bytes)
    }
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: Vec<u8>,
    pub extent: Extent,
    pub executable: bool,
    pub entry_size: u64,
    /// If it is compressed: the size of the header before the packed bytes.
    packed_after: Option<usize>,
    kind: elf::SectionType,
    link: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// An offset into the table's names.
    pub name: u32,
    pub address: ObjectAddress,
    pub size: u64,
    pub global: bool,
    /// Whether it marks code in this file.
    pub is_code: bool,
    /// Whether that code is a resolver, which returns the function that the name stands for.
    pub is_ifunc: bool,
    /// Whether it has no type, as a label in assembly.
    pub is_label: bool,
}

/// What a program asks the dynamic linker for.
#[derive(Debug, Default)]
pub struct Needs {
    pub libraries: Vec<PathBuf>,
    /// Where to look for them.
    pub directories: Vec<PathBuf>,
}

#[derive(Debug, Default)]
pub struct SymbolTable {
    pub symbols: Vec<Symbol>,
    pub names: Vec<u8>,
}

impl SymbolTable {
    pub fn push(&mut self, symbol: Symbol, name: &[u8]) {
        self.symbols.push(Symbol { name: self.names.len() as u32, ..symbol });
        self.names.extend(name.iter().chain(&[0]));
    }

    pub fn extend(&mut self, other: &SymbolTable) {
        for &symbol in &other.symbols {
            self.push(symbol, other.name(symbol.name));
        }
    }

    pub fn name(&self, offset: u32) -> &[u8] {
        Fields(self.names.get(offset as usize..).unwrap_or_default()).text()
    }
}

/// What the loader puts into a slot of the global offset table.
#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub slot: u64,
    /// An index into the dynamic symbols; zero if `addend` is the address of an ifunc's resolver.
    pub symbol: usize,
    pub addend: ObjectAddress,
}

#[derive(Debug)]
pub struct Headers {
    pub mode: Mode,
    pub build_id: Option<BuildId>,
    /// The executable segments.
    pub segments: Vec<Extent>,
    /// Where the first segment of any kind is loaded.
    pub lowest: ObjectAddress,
    /// Zero in most libraries.
    pub entry: ObjectAddress,
    pub sections: Vec<Section>,
    /// Whether the file has section headers that cannot be read.
    pub is_cut_short: bool,
    /// The content of the note called [`Headers::OWN_NOTE`], which ptscope puts into its copies of a kernel.
    pub own_note: Vec<u8>,
}

impl Headers {
    pub const OWN_NOTE: &[u8] = b"ptscope";

    pub fn read(file: &File) -> Option<Headers> {
        let data = ReadCache::new(Positioned { file, position: 0 });
        match FileKind::parse(&data).ok()? {
            FileKind::Elf32 => Headers::parse::<Elf32>(&data, file, Mode::Bits32),
            FileKind::Elf64 => Headers::parse::<Elf64>(&data, file, Mode::Bits64),
            _ => None,
        }
    }

    fn parse<Elf: FileHeader<Endian = LittleEndian>>(
        data: &ReadCache<Positioned<'_>>,
        file: &File,
        mode: Mode,
    ) -> Option<Headers> {
        let extent = |offset: Elf::Word, address: Elf::Word, size: Elf::Word| Extent {
            offset: FileOffset(offset.into()),
            address: ObjectAddress(address.into()),
            size: size.into(),
        };
        let header = Elf::parse(data).ok()?;
        let mut build_id = None;
        let mut segments = Vec::new();
        let mut lowest = ObjectAddress(u64::MAX);
        let mut own_note = Vec::new();
        for segment in header.program_headers(LE, data).ok()? {
            if segment.p_type(LE) == elf::PT_LOAD {
                lowest = lowest.min(ObjectAddress(segment.p_vaddr(LE).into()));
            }
            if segment.p_type(LE) == elf::PT_LOAD && segment.p_flags(LE).contains(elf::PF_X) {
                segments.push(extent(segment.p_offset(LE), segment.p_vaddr(LE), segment.p_filesz(LE)));
            }
            let Ok(Some(mut notes)) = segment.notes(LE, data) else { continue };
            while let Ok(Some(note)) = notes.next() {
                if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
                    build_id = BuildId::new(note.desc());
                } else if note.name() == Headers::OWN_NOTE {
                    own_note = note.desc().to_vec();
                }
            }
        }

        // Code runs without sections, so damage to them costs only names.
        let table = header.section_headers(LE, data);
        let (is_cut_short, table) = (table.is_err(), table.unwrap_or_default());
        let extent_of =
            |section: &Elf::SectionHeader| extent(section.sh_offset(LE), section.sh_addr(LE), section.sh_size(LE));
        let names = header.shstrndx(LE, data).ok().and_then(|index| extent_of(table.get(index as usize)?).read(file));
        let names = SymbolTable { symbols: Vec::new(), names: names.unwrap_or_default() };
        let name_of = |section: &Elf::SectionHeader| {
            let name = names.name(section.sh_name(LE));
            &name[..name.len().min(256)]
        };
        // GNU's older compressed sections say so by their names.
        let zdebug = |section| name_of(section).strip_prefix(b".zdebug");
        let section = |section| Section {
            name: zdebug(section).map_or(name_of(section).to_vec(), |rest| [b".debug", rest].concat()),
            extent: extent_of(section),
            executable: section.sh_flags(LE).contains(elf::SHF_EXECINSTR),
            entry_size: section.sh_entsize(LE).into(),
            packed_after: match section.sh_flags(LE).contains(elf::SHF_COMPRESSED) {
                true => Some(size_of::<Elf::CompressionHeader>()),
                false => zdebug(section).map(|_| ZDEBUG_HEADER),
            },
            kind: section.sh_type(LE),
            link: section.sh_link(LE) as usize,
        };
        let (entry, sections) = (ObjectAddress(header.e_entry(LE).into()), table.iter().map(section).collect());
        Some(Headers { mode, build_id, segments, lowest, entry, own_note, sections, is_cut_short })
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name.as_bytes())
    }

    /// The bytes of the section called `name`, unpacked if need be.
    pub fn content(&self, file: &File, name: &str) -> Option<Vec<u8>> {
        let section = self.section(name).filter(|section| section.kind != elf::SHT_NOBITS)?;
        let bytes = section.extent.read(file)?;
        let Some(header) = section.packed_after else { return Some(bytes) };
        unpack(bytes.get(header..)?)
    }

    /// `.dynsym` if `dynamic`, or else `.symtab`; empty if the file has no such table.
    pub fn symbols(&self, file: &File, dynamic: bool) -> SymbolTable {
        let kind = if dynamic { elf::SHT_DYNSYM } else { elf::SHT_SYMTAB };
        let read = || {
            let section = self.sections.iter().find(|section| section.kind == kind)?;
            let entries = section.extent.read(file)?;
            let names = self.sections.get(section.link)?.extent.read(file)?;
            let symbols = match self.mode {
                Mode::Bits64 => self.parse_symbols::<Elf64>(&entries),
                _ => self.parse_symbols::<Elf32>(&entries),
            };
            Some(SymbolTable { symbols, names })
        };
        read().unwrap_or_default()
    }

    fn parse_symbols<Elf: FileHeader<Endian = LittleEndian>>(&self, bytes: &[u8]) -> Vec<Symbol> {
        let symbol = |symbol: &Elf::Sym| {
            let section = self.sections.get(usize::from(symbol.st_shndx(LE).0));
            Symbol {
                name: symbol.st_name(LE),
                address: ObjectAddress(symbol.st_value(LE).into()),
                size: symbol.st_size(LE).into(),
                global: symbol.st_bind() == elf::STB_GLOBAL,
                is_code: matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE)
                    && symbol.st_name(LE) != 0
                    && section.is_some_and(|section| section.executable),
                is_ifunc: symbol.st_type() == elf::STT_GNU_IFUNC,
                is_label: symbol.st_type() == elf::STT_NOTYPE,
            }
        };
        entries(bytes).iter().map(symbol).collect()
    }

    /// The relocations of the section called `name`.
    pub fn relocations(&self, file: &File, name: &str) -> Vec<Relocation> {
        let Some(section) = self.section(name) else { return Vec::new() };
        let bytes = section.extent.read(file).unwrap_or_default();
        let relocation = |slot: u64, symbol: u32, addend: i64| Relocation {
            slot,
            symbol: symbol as usize,
            addend: ObjectAddress(addend as u64),
        };
        match self.mode {
            Mode::Bits64 => entries::<<Elf64 as FileHeader>::Rela>(&bytes)
                .iter()
                .map(|rela| {
                    relocation(Rela::r_offset(rela, LE), Rela::r_sym(rela, LE, false), Rela::r_addend(rela, LE))
                })
                .collect(),
            _ => entries::<<Elf32 as FileHeader>::Rel>(&bytes)
                .iter()
                .map(|rel| relocation(Rel::r_offset(rel, LE).into(), Rel::r_sym(rel, LE), 0))
                .collect(),
        }
    }

    /// `None` unless it is a dynamically linked 64-bit file.
    pub fn needs(&self, file: &File) -> Option<Needs> {
        let section = self.section(".dynamic").filter(|_| self.mode == Mode::Bits64)?;
        let names = SymbolTable { symbols: Vec::new(), names: self.sections.get(section.link)?.extent.read(file)? };
        let mut needs = Needs::default();
        for entry in entries::<<Elf64 as FileHeader>::Dyn>(&section.extent.read(file)?) {
            let text = OsStr::from_bytes(names.name(entry.d_val.get(LE) as u32));
            match entry.d_tag.get(LE) {
                elf::DT_NEEDED => needs.libraries.push(text.into()),
                elf::DT_RUNPATH | elf::DT_RPATH => needs.directories.extend(std::env::split_paths(text)),
                _ => {}
            }
        }
        Some(needs)
    }

    /// The functions that `.eh_frame` describes, which stripping leaves in place.
    pub fn unwind_ranges(&self, file: &File) -> Vec<Range<ObjectAddress>> {
        let Some(section) = self.section(".eh_frame") else { return Vec::new() };
        let bytes = section.extent.read(file).unwrap_or_default();
        let mut frames = EhFrame::new(&bytes, gimli::LittleEndian);
        frames.set_address_size(self.mode.bits() as u8 / 8);
        let bases = BaseAddresses::default().set_eh_frame(section.extent.address.0);
        let mut entries = frames.entries(&bases);
        let mut ranges = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(EhFrame::cie_from_offset)
            {
                ranges.push(ObjectAddress(fde.initial_address())..ObjectAddress(fde.end_address()));
            }
        }
        ranges
    }
}

/// Decompresses xz, zstd, gzip or zlib. `None` if the data is damaged, or grows more than real code or DWARF would.
pub fn unpack(packed: &[u8]) -> Option<Vec<u8>> {
    const MAX_RATIO: u64 = 200;
    const MAX_SIZE: u64 = 2 << 30;
    let reader: Box<dyn Read + '_> = match packed {
        [0xfd, b'7', b'z', ..] => Box::new(lzma_rust2::XzReader::new(packed, false)),
        [0x28, 0xb5, ..] => Box::new(zstd::Decoder::with_buffer(packed).ok()?),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(packed)),
        _ => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
    };
    let limit = (MAX_RATIO * packed.len() as u64).clamp(1 << 20, MAX_SIZE);
    let mut bytes = Vec::new();
    let size = reader.take(limit).read_to_end(&mut bytes).ok()?;
    ((size as u64) < limit).then_some(bytes)
}

fn entries<T: Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}

/// A file with a cursor of its own, because the descriptor's cursor is shared between threads.
struct Positioned<'a> {
    file: &'a File,
    position: u64,
}

impl ReadCacheOps for Positioned<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        self.file.metadata().map(|metadata| metadata.len()).map_err(drop)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let length = self.file.read_at(buffer, self.position).map_err(drop)?;
        self.position += length as u64;
        Ok(length)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.file.read_exact_at(buffer, self.position).map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}
