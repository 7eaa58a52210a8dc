//! The executable mappings of a process.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::object::{Library, Object, ObjectId};
use super::patches::Patches;
use crate::stream::{BuildId, Code, Map, Memory, Unavailable};
use crate::units::{Address, FileOffset, Nanos, Thread, Tsc};

/// Stays the same for as long as every address that had a meaning keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpaceId(pub u32);

impl SpaceId {
    /// Leaves three bits for the users of ids.
    pub const MAX: u32 = (1 << 29) - 1;
}

/// An object as one process has loaded it. Processes that load it once share the placement,
/// whatever the address, and with it everything that has been worked out about its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    object: ObjectId,
    /// Tells apart several loads in one process.
    instance: u32,
    /// Names the bytes in which the text differs from the object's, if it does.
    edits: Option<BuildId>,
}

#[derive(Clone, Debug)]
pub struct Mapping {
    start: Address,
    end: Address,
    /// Where the file's first byte would be.
    base: Address,
    pub path: Arc<Path>,
    pub code: Result<(Arc<Object>, Placement), Unavailable>,
    /// The record that made it, with its time. Later ones may have replaced parts.
    origin: Arc<(Nanos, Map)>,
    /// The same for its edits.
    pub edited_by: Option<Arc<(Nanos, Map)>>,
}

impl Mapping {
    pub fn base(&self) -> Address {
        self.base
    }

    pub fn addresses(&self) -> Range<Address> {
        self.start..self.end
    }

    pub fn offset_of(&self, address: Address) -> FileOffset {
        FileOffset(address.0.wrapping_sub(self.base.0))
    }

    /// Whether its code was copied from memory at some other time than it ran.
    pub fn is_snapshot(&self) -> bool {
        self.code.as_ref().is_ok_and(|(object, _)| object.is_snapshot())
    }

    /// gdb steps displaced instructions in two slots of 16 bytes, which start two bytes past the entry point.
    pub fn has_gdb_slot_at(&self, address: Address) -> bool {
        let entry = self.code.as_ref().ok().and_then(|(object, _)| object.image().ok()?.entry);
        entry.is_some_and(|entry| entry.0 != 0 && matches!(self.offset_of(address).0.wrapping_sub(entry.0), 2 | 18))
    }

    pub fn follows_syscall(&self, address: Address) -> bool {
        self.follows(address, b"\x0f\x05")
    }

    /// Whether `address` may follow `rt_sigreturn`: a SYSCALL right after a load of 15, or any `int 0x80`.
    pub fn follows_sigreturn(&self, address: Address) -> bool {
        self.follows(address, b"\x0f\0\0\0\x0f\x05") || self.follows(address, b"\xcd\x80")
    }

    fn follows(&self, address: Address, code: &[u8]) -> bool {
        let before = FileOffset(self.offset_of(address).0.wrapping_sub(code.len() as u64));
        let text = self.code.as_ref().ok().and_then(|(object, _)| object.image().ok()?.text(before));
        text.is_some_and(|text| text.bytes.starts_with(code))
    }

    /// The bytes in which its text differs from its file.
    pub fn edits(&self) -> Option<&Arc<Memory>> {
        Some(self.edited_by.as_ref()?.1.edits()?.1)
    }

    /// Whether an address means the same in both.
    pub fn has_same_code(&self, other: &Mapping) -> bool {
        self.placement() == other.placement()
            && if self.code.is_ok() { self.base == other.base } else { self.path == other.path }
    }

    fn placement(&self) -> Option<Placement> {
        self.code.as_ref().ok().map(|&(_, placement)| placement)
    }

    /// The record that made it, whole, and its time.
    pub fn origin(&self) -> &Arc<(Nanos, Map)> {
        &self.origin
    }

    /// A record for the part that is left.
    pub fn remainder(&self) -> Map {
        Map {
            start: self.start,
            length: self.end.0 - self.start.0,
            offset: self.offset_of(self.start),
            ..self.origin.1.clone()
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    pub id: SpaceId,
    /// Ascending and disjoint.
    mappings: Vec<Mapping>,
    has_had_snapshot: bool,
}

/// The two halves of what a thread, or the guest that it runs, can address.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub user: &'a AddressSpace,
    pub kernel: &'a AddressSpace,
}

impl<'a> View<'a> {
    #[inline]
    pub fn half(self, is_kernel: bool) -> &'a AddressSpace {
        if is_kernel { self.kernel } else { self.user }
    }
}

impl AddressSpace {
    pub const EMPTY: &AddressSpace = &AddressSpace { id: SpaceId(0), mappings: Vec::new(), has_had_snapshot: false };

    /// One that has `length` bytes of `code` at `start`, and the object that they are in.
    pub fn of(code: Code, start: Address, length: u64) -> (Arc<AddressSpace>, Arc<Object>) {
        let map = Map::of(&code, Thread::UNKNOWN, start, length);
        let mut library = Library::default();
        let mut space = AddressSpace::default();
        space.insert(space.resolve(map, Nanos(0), &mut library));
        (Arc::new(space), library.object(&code))
    }

    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// Whether each address that both have mapped means the same in both.
    pub fn agrees_with(&self, other: &AddressSpace) -> bool {
        let agrees = |own: &AddressSpace, other: &AddressSpace| {
            own.mappings.iter().all(|mapping| other.mapping(mapping.start).is_none_or(|its| its.has_same_code(mapping)))
        };
        std::ptr::eq(self, other) || (agrees(self, other) && agrees(other, self))
    }

    pub fn is_empty(&self) -> bool {
        self.mappings.is_empty()
    }

    #[inline]
    pub fn holds_vm(&self) -> bool {
        self.mappings.first().is_some_and(|first| first.start == Address(0) && first.path.as_os_str() == Map::VM_MARK)
    }

    /// Whether any mapping so far has been a snapshot.
    pub fn has_had_snapshot(&self) -> bool {
        self.has_had_snapshot
    }

    /// Notes that the bytes at `address` changed, and returns where they are.
    pub fn poke(
        &self,
        patches: &mut Patches,
        address: Address,
        time: Tsc,
        old: &[u8],
        new: &[u8],
    ) -> Option<(ObjectId, FileOffset)> {
        let mapping = self.mapping(address)?;
        let object = mapping.placement()?.object;
        let offset = mapping.offset_of(address);
        patches.add(object, offset, time, old, new);
        Some((object, offset))
    }

    /// Gives the file that starts where `map` does the edits of `map`, which came at `time`. False if it has them
    /// already.
    pub fn edit(&mut self, map: &Map, time: Nanos) -> bool {
        let is_any =
            |(_, edits): &(_, &Arc<Memory>)| !edits.parts.is_empty() || edits.settled_from(FileOffset(0)) != u64::MAX;
        let id = map.edits().filter(is_any).map(|(id, _)| id);
        let origin = id.map(|_| Arc::new((time, map.clone())));
        let mut has_changed = false;
        for mapping in self.mappings.iter_mut().filter(|each| each.base == map.start && !each.origin.1.is_runtime_code)
        {
            if let Ok((_, placement)) = &mut mapping.code {
                has_changed |= std::mem::replace(&mut placement.edits, id) != id;
                mapping.edited_by.clone_from(&origin);
            }
        }
        has_changed
    }

    pub fn remove_anonymous(&mut self) {
        self.mappings.retain(|mapping| mapping.path.as_os_str() != Map::ANONYMOUS);
    }

    pub fn mapping(&self, address: Address) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.start <= address)
    }

    /// Where the first byte of a placed object's file would be.
    pub fn base(&self, placement: Placement) -> Option<Address> {
        self.mappings.iter().find(|mapping| mapping.placement() == Some(placement)).map(|mapping| mapping.base)
    }

    /// What `map`, made at `time`, would add to this space.
    pub fn resolve(&self, map: Map, time: Nanos, library: &mut Library) -> Mapping {
        let base = Address(map.start.0.wrapping_sub(map.offset.0));
        let code = map.code.as_ref().map_err(|&why| why).map(|code| {
            let object = library.object_in(code, map.thread.pid.vm());
            let mut placements = (0..).map(|instance| Placement { object: object.id, instance, edits: None });
            let free = placements.find(|&placement| self.base(placement).is_none_or(|taken| taken == base));
            (object, free.expect("there are fewer mappings than instances"))
        });
        let end = Address(map.start.0.saturating_add(map.length));
        Mapping {
            start: map.start,
            end,
            base,
            path: map.path.as_path().into(),
            code,
            origin: Arc::new((time, map)),
            edited_by: None,
        }
    }

    fn overlapped(&self, new: &Mapping) -> std::ops::Range<usize> {
        let first = self.mappings.partition_point(|old| old.end <= new.start);
        first..first + self.mappings[first..].partition_point(|old| old.start < new.end)
    }

    /// Whether `new` puts something else where code could have run.
    pub fn is_changed_by(&self, new: &Mapping) -> bool {
        // Bytes for anonymous memory only tell more of the same thing.
        let is_filled_in =
            |old: &Mapping| old.code.is_err() && old.path.as_os_str() == Map::ANONYMOUS && !new.origin.1.is_file();
        self.mappings[self.overlapped(new)].iter().any(|old| !is_filled_in(old) && !old.has_same_code(new))
    }

    pub fn insert(&mut self, new: Mapping) {
        if new.start == new.end {
            return;
        }
        self.has_had_snapshot |= new.is_snapshot();
        let range = self.overlapped(&new);
        let old = &self.mappings[range.clone()];
        let before =
            old.first().filter(|old| old.start < new.start).map(|old| Mapping { end: new.start, ..old.clone() });
        let after = old.last().filter(|old| old.end > new.end).map(|old| Mapping { start: new.end, ..old.clone() });
        self.mappings.splice(range, before.into_iter().chain([new]).chain(after));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::Memory;

    fn map(space: &mut AddressSpace, library: &mut Library, name: &str, start: u64, length: u64) -> bool {
        let code = Code::of_memory(name.into(), Memory::default());
        let mapping = space.resolve(Map::of(&code, Thread::UNKNOWN, Address(start), length), Nanos(0), library);
        let changed = space.is_changed_by(&mapping);
        space.insert(mapping);
        changed
    }

    #[test]
    fn a_later_mapping_replaces_only_what_it_overlaps() {
        let (mut space, mut library) = Default::default();
        assert!(!map(&mut space, &mut library, "a", 0x1000, 0x3000));
        assert!(!map(&mut space, &mut library, "a", 0x1000, 0x3000));
        assert!(map(&mut space, &mut library, "b", 0x2000, 0x1000));
        let at = |address| {
            space.mapping(Address(address)).map(|m| (m.path.to_str().unwrap(), m.offset_of(Address(address)).0))
        };
        assert_eq!(
            [at(0xfff), at(0x1fff), at(0x2000), at(0x3000), at(0x4000)],
            [None, Some(("a", 0xfff)), Some(("b", 0)), Some(("a", 0x2000)), None]
        );
    }

    #[test]
    fn an_object_loaded_twice_has_two_placements() {
        let (mut space, mut library) = Default::default();
        map(&mut space, &mut library, "a", 0x1000, 0x1000);
        map(&mut space, &mut library, "a", 0x8000, 0x1000);
        for start in [Address(0x1000), Address(0x8000)] {
            assert_eq!(space.base(space.mapping(start).unwrap().placement().unwrap()), Some(start));
        }
    }
}
