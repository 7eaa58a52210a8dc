//! Finds what a function id stands for.

mod source_cache;
mod sources;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
pub use source_cache::Level;
use source_cache::Sources;

use super::function::Function;
use super::image::Image;
use super::language::Language;
use super::name::Name;
use super::object::{Object, ObjectId};
use super::pattern::Pattern;
use super::place::{FunctionId, Place, Space};
use super::role::Role;
use super::visibility::Visibility;
use crate::stream::{Patchable, printable, printable_path};
use crate::units::{Address, FileOffset, ObjectAddress};
use crate::x86::{self, Class, Insn, Mode, StackUse};

/// No more of a function is searched for an instruction. Code without symbols can be one function of any size.
const MAX_SEARCHED_BYTES: usize = 64 << 10;

/// Describes functions on demand, since few of an object's ever run.
#[derive(Debug, Default)]
pub struct Catalog {
    /// It must be set before any function is asked for.
    pub visibility: Option<Arc<Visibility>>,
    unloaded: Vec<Arc<Object>>,
    by_first_function: BTreeMap<u32, Arc<Object>>,
    described: FxHashMap<FunctionId, Arc<Function>>,
    /// By their name and space, the first that was met of a function's tiers.
    first_tiers: FxHashMap<(Arc<str>, Space), FunctionId>,
    sources: Sources,
    stack_uses: FxHashMap<FunctionId, StackUse>,
    /// For each function, the others into whose middle it can jump.
    jumps_into: FxHashMap<FunctionId, Vec<FunctionId>>,
    /// How many have been added since the last release.
    new_objects: usize,
}

/// A function within its object.
struct Located<'a> {
    object: &'a Object,
    image: &'a Image,
    index: usize,
}

impl Catalog {
    pub fn add(&mut self, object: Arc<Object>) {
        self.unloaded.push(object);
        self.new_objects += 1;
    }

    /// Those that have not been let go, in the order in which they were first mapped.
    pub fn objects(&self) -> Vec<Arc<Object>> {
        let mut objects: Vec<_> = self.unloaded.iter().chain(self.by_first_function.values()).cloned().collect();
        objects.sort_by_key(|object| object.id);
        objects.dedup_by_key(|object| object.id);
        objects
    }

    fn object_count(&self) -> usize {
        self.unloaded.len() + self.by_first_function.len()
    }

    /// Whether enough objects have come since the last release to be worth another, which goes through `in_use` ids.
    pub fn is_release_due(&self, in_use: usize) -> bool {
        const MIN_NEW_OBJECTS: usize = 256;
        const IDS_FOR_EACH_NEW_OBJECT: usize = 64;
        self.new_objects >= MIN_NEW_OBJECTS.max(self.object_count() / 2).max(in_use / IDS_FOR_EACH_NEW_OBJECT)
    }

    /// Lets go of the objects that no mapping holds.
    /// Of their functions, only those `in_use` can be asked for afterwards.
    pub fn release_unmapped(&mut self, in_use: impl Iterator<Item = FunctionId>) {
        self.new_objects = 0;
        let is_unmapped = |object: &Arc<Object>| Arc::strong_count(object) == 1;
        if !self.unloaded.iter().chain(self.by_first_function.values()).any(is_unmapped) {
            return;
        }
        let in_use: FxHashSet<FunctionId> = in_use.collect();
        self.stack_uses.retain(|id, _| in_use.contains(id));
        self.jumps_into.retain(|id, _| in_use.contains(id));
        self.first_tiers.retain(|_, id| in_use.contains(id));
        self.described = in_use.into_iter().map(|id| (id, Arc::clone(self.function(id)))).collect();
        // Another thread may map an object again at any moment. Unwrapping either wins that race or fails.
        let keep = |object: Arc<Object>| Arc::try_unwrap(object).err();
        self.unloaded = std::mem::take(&mut self.unloaded).into_iter().filter_map(keep).collect();
        let loaded = std::mem::take(&mut self.by_first_function).into_iter();
        self.by_first_function = loaded.filter_map(|(first, object)| Some((first, keep(object)?))).collect();
        let kept: FxHashSet<ObjectId> = self.by_first_function.values().map(|object| object.id).collect();
        self.sources.release(|id| kept.contains(&id));
    }

    /// `id` must come from an object that has been added.
    pub fn function(&mut self, id: FunctionId) -> &Arc<Function> {
        if id.is_inlined() {
            return &self.sources.inlined[id.index() as usize];
        }
        if !self.described.contains_key(&id) {
            let function = self.locate(id).describe(id.space());
            self.described.insert(id, Arc::new(self.with_visibility(function)));
        }
        &self.described[&id]
    }

    /// The id under which `id` is counted. It is another only for a further tier of a function.
    pub fn first_tier(&mut self, id: FunctionId) -> FunctionId {
        let function = self.function(id);
        let name = function.has_tiers().then(|| Arc::clone(&function.name.text));
        name.map_or(id, |name| *self.first_tiers.entry((name, id.space())).or_insert(id))
    }

    fn with_visibility(&self, function: Function) -> Function {
        let is_hidden = self.visibility.as_ref().is_some_and(|visibility| visibility.hides(&function));
        Function { is_hidden: function.is_hidden || is_hidden, ..function }
    }

    /// The function's bytes, as they were copied. There are none once its code has been let go.
    pub fn text(&mut self, id: FunctionId) -> (&[u8], Mode) {
        let Some(located) = self.try_locate(id) else { return (&[], Mode::default()) };
        let text = located.offsets().and_then(|offsets| located.image.text(offsets.start));
        (text.map_or(&[], |text| &text.bytes[..text.function_bytes.min(text.bytes.len())]), located.image.mode)
    }

    /// Whether `caller` has a direct call of `callee`, or an indirect call. True if its code has been let go.
    pub fn may_call(&mut self, caller: FunctionId, callee: FunctionId) -> bool {
        let Some(located) = self.try_locate(caller) else { return true };
        let (object, start) = (located.object.id, located.image.functions.range(located.index).start);
        let callee = self.try_locate(callee).filter(|callee| callee.object.id == object);
        let entry = callee.map(|callee| Address(callee.image.functions.range(callee.index).start.0));
        let (bytes, mode) = self.text(caller);
        bytes.len() > MAX_SEARCHED_BYTES
            || x86::instructions(Address(start.0), bytes, mode).any(|(address, insn)| {
                let target = address.plus(insn.length.into()).plus(insn.displacement as u64);
                insn.class == Class::IndirectCall || (insn.class == Class::Call && Some(target) == entry)
            })
    }

    /// Whether the function is sure to leave its own code only by returning.
    pub fn is_leaf(&mut self, id: FunctionId) -> bool {
        let (bytes, mode) = self.text(id);
        let stays = |(address, insn): (Address, Insn)| match insn.class {
            Class::Plain | Class::Return => true,
            Class::Jump | Class::Conditional => {
                address.plus(insn.length.into()).plus(insn.displacement as u64).0 < bytes.len() as u64
            }
            _ => false,
        };
        (1..MAX_SEARCHED_BYTES).contains(&bytes.len()) && x86::instructions(Address(0), bytes, mode).all(stays)
    }

    /// Whether `from` has a direct jump into `to`, other than to its start.
    pub fn jumps_into(&mut self, from: FunctionId, to: FunctionId) -> bool {
        if !self.jumps_into.contains_key(&from) {
            let targets = self.try_locate(from).and_then(|located| located.jump_targets(from.space()));
            let in_middle = targets.into_iter().flatten().filter(|target| !target.is_entry());
            self.jumps_into.insert(from, in_middle.map(|target| target.function).collect());
        }
        self.jumps_into[&from].contains(&to)
    }

    /// The most that any instruction of the function does to the stack pointer.
    pub fn stack_use(&mut self, id: FunctionId) -> StackUse {
        if let Some(&known) = self.stack_uses.get(&id) {
            return known;
        }
        let most = if self.function(id).role.switches_stacks() || self.try_locate(id).is_none() {
            StackUse::Switch
        } else {
            let (bytes, mode) = self.text(id);
            let searched = &bytes[..bytes.len().min(MAX_SEARCHED_BYTES)];
            let uses = x86::instructions(Address(0), searched, mode).map(|(_, insn)| insn.stack);
            uses.chain((searched.len() < bytes.len()).then_some(StackUse::Switch)).max().unwrap_or(StackUse::None)
        };
        *self.stack_uses.entry(id).or_insert(most)
    }

    /// Whether `place` follows the signature that the kernel demands of a restartable sequence's abort handler.
    pub fn is_rseq_abort(&mut self, place: Place) -> bool {
        const RSEQ_SIG: [u8; 4] = 0x5305_3053_u32.to_le_bytes();
        self.bytes_before(place) == Some(RSEQ_SIG)
    }

    /// Whether `place` follows a direct call of anything but the start of its own function.
    pub fn follows_inner_call(&mut self, place: Place) -> bool {
        let Some([0xe8, displacement @ ..]) = self.bytes_before::<5>(place) else { return false };
        place.offset.wrapping_add_signed(i32::from_le_bytes(displacement)) != 0
    }

    /// The function that the direct call before `place` calls, if both are in one object.
    pub fn callee_before(&mut self, place: Place) -> Option<FunctionId> {
        let [0xe8, displacement @ ..] = self.bytes_before::<5>(place)? else { return None };
        let target = self.place_after(place, i32::from_le_bytes(displacement).into())?;
        target.is_entry().then_some(target.function)
    }

    /// Whether `from` is the PLT stub of `to`, or has a direct jump into it.
    pub fn leads_to(&mut self, from: FunctionId, to: FunctionId) -> bool {
        let target = Arc::clone(self.function(to));
        if let Some(name) = self.function(from).name.text.strip_suffix("@plt") {
            return *target.name.text == *name || target.aliases.iter().any(|alias| *alias.name.text == *name);
        }
        let targets = self.try_locate(from).and_then(|located| located.jump_targets(from.space()));
        targets.is_some_and(|targets| targets.iter().any(|target| target.function == to))
    }

    /// If the instruction at `from` is a direct call or jump to `to`: its class, and the place after it.
    pub fn direct_branch(&mut self, from: Place, to: Place) -> Option<(Class, Place)> {
        let (object, start) = self.origin(from)?;
        let image = self.try_locate(from.function)?.image;
        let insn = x86::Reader::new(image.text(start)?.bytes, image.mode).read().ok()?;
        let target = FileOffset((start.0 + u64::from(insn.length)).wrapping_add_signed(insn.displacement.into()));
        let next = Place { offset: from.offset.wrapping_add(insn.length.into()), ..from };
        let is_direct = matches!(insn.class, Class::Call | Class::Jump | Class::Conditional);
        (is_direct && self.origin(to) == Some((object, target))).then_some((insn.class, next))
    }

    fn bytes_before<const N: usize>(&mut self, place: Place) -> Option<[u8; N]> {
        let located = self.try_locate(place.function)?;
        let start = located.offsets()?.start.0.checked_add_signed(place.signed_offset() - N as i64)?;
        located.image.text(FileOffset(start))?.bytes.first_chunk().copied()
    }

    pub fn origin(&mut self, place: Place) -> Option<(ObjectId, FileOffset)> {
        let located = self.try_locate(place.function)?;
        Some((located.object.id, FileOffset(located.offsets()?.start.0.wrapping_add_signed(place.signed_offset()))))
    }

    /// Why the kernel may rewrite the instruction at `place`, as far as its tables say.
    pub fn patchable(&mut self, place: Place) -> Option<Patchable> {
        let Located { image, index, .. } = self.locate(place.function);
        let sites = &image.memory()?.patchable;
        let function_start = image.functions.range(index).start.0;
        let offset = function_start.wrapping_add_signed(place.signed_offset());
        let listed = sites.binary_search_by_key(&offset, |(site, _)| site.0).ok().map(|found| sites[found].1);
        // The table of ftrace's sites is freed at boot, but each is a five-byte NOP that opens a function,
        // after an ENDBR or the NOP that has taken its place.
        let start = image.text(FileOffset(function_start))?.bytes;
        let first = [b"\xf3\x0f\x1e\xfa", b"\x66\x0f\x1f\0"]
            .iter()
            .find_map(|endbr| start.strip_prefix(*endbr))
            .unwrap_or(start);
        let is_ftrace = place.offset as usize == start.len() - first.len() && first.starts_with(b"\x0f\x1f\x44\0\0");
        listed.or((is_ftrace && place.function.space().is_kernel()).then_some(Patchable::Ftrace))
    }

    /// The place that lies `distance` bytes after `from` in the same object.
    pub fn place_after(&mut self, from: Place, distance: i64) -> Option<Place> {
        let (_, start) = self.origin(from)?;
        let image = self.try_locate(from.function)?.image;
        let end = FileOffset(start.0.wrapping_add_signed(distance));
        let place = image.text(end).filter(|_| image.holds_together(start, end))?.place;
        Some(Place { function: place.function.in_space(from.function.space()), ..place })
    }

    /// Every function of the object that holds `id`, in the same space.
    pub fn neighbours(&mut self, id: FunctionId) -> Vec<FunctionId> {
        let Some(Located { image, .. }) = self.try_locate(id) else { return Vec::new() };
        (image.first_function..)
            .take(image.functions.len())
            .map(|index| FunctionId(index).in_space(id.space()))
            .collect()
    }

    fn locate(&mut self, id: FunctionId) -> Located<'_> {
        self.try_locate(id).expect("objects are announced before their code runs")
    }

    fn try_locate(&mut self, id: FunctionId) -> Option<Located<'_>> {
        if find(&self.by_first_function, id).is_none() {
            self.unloaded.retain(|object| {
                let Some(image) = object.loaded_image() else { return true };
                self.by_first_function.insert(image.first_function, Arc::clone(object));
                false
            });
        }
        find(&self.by_first_function, id)
    }
}

fn find(objects: &BTreeMap<u32, Arc<Object>>, id: FunctionId) -> Option<Located<'_>> {
    let (first, object) = objects.range(..=id.index()).next_back().filter(|_| !id.is_inlined())?;
    let image = object.loaded_image()?;
    let index = (id.index() - first) as usize;
    (index < image.functions.len()).then_some(Located { object, image, index })
}

impl Object {
    /// `id` must be one of this object's functions. `None` unless its code has run.
    pub fn function(&self, id: FunctionId) -> Option<Function> {
        let image = self.loaded_image()?;
        let index = (id.index() - image.first_function) as usize;
        Some(Located { object: self, image, index }.describe(id.space()))
    }

    fn all(&self) -> impl Iterator<Item = Located<'_>> {
        let image = self.image().ok().into_iter();
        image.flat_map(move |image| (0..image.functions.len()).map(move |index| Located { object: self, image, index }))
    }

    /// Whether or not they have run.
    pub(super) fn functions(&self) -> impl Iterator<Item = Function> {
        self.all().map(|located| located.describe(Space::User))
    }

    /// The functions that `pattern` names, each with its bytes' place in the file.
    pub fn search(&self, pattern: &Pattern) -> Vec<(Function, Range<FileOffset>)> {
        let found = self.all().filter_map(|located| Some((located.describe(Space::User), located.offsets()?)));
        found.filter(|(function, _)| pattern.matches(function)).collect()
    }
}

impl Located<'_> {
    /// The places in other functions to which it has a direct jump.
    fn jump_targets(&self, space: Space) -> Option<Vec<Place>> {
        let start = self.offsets()?.start;
        let own = self.image.text(start)?;
        let bytes = &own.bytes[..own.function_bytes.min(own.bytes.len()).min(MAX_SEARCHED_BYTES)];
        let jumps = x86::instructions(Address(start.0), bytes, self.image.mode)
            .filter(|(_, insn)| matches!(insn.class, Class::Jump | Class::Conditional))
            .map(|(at, insn)| at.plus(insn.length.into()).plus(insn.displacement as u64).0)
            .filter(|target| target.wrapping_sub(start.0) >= bytes.len() as u64);
        let targets = jumps.filter_map(|target| self.image.text(FileOffset(target))).map(|text| text.place);
        Some(targets.map(|place| Place { function: place.function.in_space(space), ..place }).collect())
    }

    fn offsets(&self) -> Option<Range<FileOffset>> {
        let range = self.image.functions.range(self.index);
        let start = self.image.offset_of(range.start)?;
        Some(start..FileOffset(start.0.saturating_add(range.end.0 - range.start.0)))
    }

    fn describe(&self, space: Space) -> Function {
        let Located { object, image, index } = *self;
        let start = image.functions.range(index).start;
        let owner = image.owners.iter().find(|(extent, _)| extent.addresses().contains(&start));
        let address = owner
            .map_or(start, |(extent, owner)| ObjectAddress(owner.address.0.wrapping_add(start.0 - extent.address.0)));
        let owner = owner.map(|(_, owner)| owner);
        let object = owner.map_or_else(|| printable_path(&object.path), |owner| printable(owner.object.as_bytes()));
        let nameless = move |object: &str| format!("{}+{address}", object.rsplit('/').next().unwrap_or_default());
        let (name, aliases) = image.functions.names(index);
        // The tiers of one function lie apart, and must still be described alike.
        let has_tiers = name.as_ref().is_some_and(|name| name.language == Language::JavaScript);
        let address = if has_tiers { ObjectAddress(0) } else { address };
        Function {
            name: name.unwrap_or_else(|| Name::plain(nameless(&object))),
            aliases,
            object,
            build_id: owner.map_or(image.build_id, |owner| owner.build_id),
            address,
            section: owner.and_then(|owner| Some(printable(owner.section.as_ref()?.as_bytes()))),
            space,
            role: image.functions.role(index),
            is_cold_part: image.functions.is_cold_part(index),
            is_inlined: false,
            is_unwatched: image.is_unwatched(),
            is_hidden: image.functions.role(index) == Role::Thunk,
        }
    }
}
