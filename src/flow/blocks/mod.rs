//! Straight-line code, disassembled on first use.
//!
//! Blocks are keyed by object and file offset, so all processes share them wherever they load the code.

mod counts;
mod id;
mod ip_cache;
mod patched;

use std::ops::Index;
use std::path::Path;
use std::sync::{Arc, Weak};

pub use counts::{BlockCounts, Times};
pub use id::BlockId;
use ip_cache::IpCache;
pub use ip_cache::IpContext;
use rustc_hash::FxHashMap;

use super::functions::{FunctionNumber, Interest, MetFunction, MetFunctions};
use super::loss::Loss;
use crate::code::{Image, Object, ObjectId, Patches, Place, Placement, Role, Space, SpaceId, View};
use crate::pt::scan::Position;
use crate::stream::{Memory, Unavailable};
use crate::units::{Address, FileOffset};
use crate::x86::{self, Class, Insn, Mode, Reader, StackTop, Undecodable};

const MAX_INSTRUCTIONS: u8 = 100;
const MAX_INSTRUCTION_LENGTH: usize = 15;
/// Past this many blocks, a decoder starts afresh.
const MAX_BLOCKS: usize = 1 << 20;
/// Images that nothing maps are looked for once in this many pieces.
const RELEASE_PERIOD: u32 = 8;

/// How a block ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// With an instruction of this class.
    By(Class),
    /// The block is empty, because its bytes are no instruction.
    Undecodable(Undecodable),
    /// The block is empty, and stands for a branch's destination outside its object, which only an address space can
    /// resolve.
    Outside,
    /// The block is empty, and stands for an instruction that is not the same at all times.
    Patched,
    /// The block is empty, because its instruction changed at some unknown point of this time.
    Unsettled,
}

/// Instructions of one function, of which only the last can branch.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    offset: FileOffset,
    /// An index into the regions.
    region: u32,
    /// How far the last instruction branches, if it is a direct branch.
    displacement: i32,
    /// The next block when falling through, and when branching. Each is linked on first use.
    links: [BlockId; 2],
    pub place: Place,
    /// That of the place's function.
    pub number: FunctionNumber,
    /// The block's size in bytes, and that of its last instruction.
    pub length: u16,
    pub last_length: u8,
    pub instructions: u8,
    pub exit: Exit,
    /// Whether arriving here from another function counts as a call.
    pub is_entry: bool,
    /// Whether the flow from here loops without ever needing a packet.
    pub is_endless: bool,
    /// Whether it ends with a return or an indirect jump that may leave the stack.
    pub switches_stack: bool,
    /// Whether it ends with the RET of an inline retpoline that stands for a call. The callee returns past the CALL
    /// that comes next.
    is_retpoline_call: bool,
    /// The function's role. A role in scheduling is given only to the function's first block.
    pub role: Role,
}

impl Block {
    /// Whether the flow must take the branch or must fall through; `None` if the trace decides.
    pub fn fixed_way(&self) -> Option<bool> {
        match self.exit {
            Exit::By(Class::Plain | Class::CallNext | Class::PageSwitch) => Some(false),
            Exit::By(Class::Jump | Class::Call | Class::CallOver) => Some(true),
            _ => None,
        }
    }

    /// `code` starts with the block.
    fn extend(&mut self, insn: Insn, code: &[u8]) {
        self.length += u16::from(insn.length);
        self.instructions += 1;
        self.last_length = insn.length;
        self.displacement = insn.displacement;
        // Such a call only jumps over the trap that it sets for speculation. The return address is then dropped, or
        // else replaced for a return that must undo the call.
        let is_over_trap = insn.class == Class::CallOver || (insn.class == Class::Call && self.role == Role::Thunk);
        let target = usize::from(self.length).wrapping_add_signed(insn.displacement as isize);
        let is_inline_thunk =
            self.role != Role::Thunk && code.get(self.length.into()..target) == Some(&x86::INLINE_TRAP);
        self.exit = Exit::By(match is_over_trap {
            _ if insn.class == Class::Call && is_inline_thunk => Class::CallOver,
            true if code.get(target..).is_some_and(x86::replaces_return_address) => Class::Call,
            true => Class::CallOver,
            false => insn.class,
        });
    }

    /// Whether a direct branch from here to `next` leaves the stack as it is. A thunk that leads to another is one thunk.
    pub fn shares_frame_with(&self, next: &Block) -> bool {
        self.number == next.number || (self.role == Role::Thunk && next.role == Role::Thunk)
    }

    pub fn in_same_object(&self, other: &Block) -> bool {
        self.region == other.region
    }
}

/// One load of an object, read in one execution mode and one space.
#[derive(Debug)]
struct Region {
    object_id: ObjectId,
    path: Arc<Path>,
    /// Dangles once nothing maps the object. The image is then let go, and the blocks stay for its return.
    object: Weak<Object>,
    image: Option<Arc<Image>>,
    placement: Placement,
    mode: Mode,
    space: Space,
    is_snapshot: bool,
    /// The bytes in which the text differs from the image.
    edits: Option<Arc<Memory>>,
    /// The address space that asked last, and the object's base address in it.
    base: Option<(SpaceId, Address)>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct RegionKey {
    placement: Placement,
    mode: Mode,
    space: Space,
    /// Blocks hold function ids, so an object that is read again with other ids needs a new region.
    first_function: u32,
}

impl Region {
    /// The object may have been let go and read again since the region was last used.
    fn attach(&mut self, object: &Arc<Object>, image: &Arc<Image>) {
        if self.object.as_ptr() != Arc::as_ptr(object) {
            self.object = Arc::downgrade(object);
            self.image = Some(Arc::clone(image));
        }
    }

    /// How many bytes from `offset` on are known not to change while the region is in use.
    fn settled_from(&self, offset: FileOffset) -> u64 {
        self.edits.as_deref().or(self.image().memory()).map_or(u64::MAX, |memory| memory.settled_from(offset))
    }

    /// How many bytes from `offset` on are settled, and are those of the image.
    fn untouched_from(&self, offset: FileOffset) -> u64 {
        let edit = self.edits.as_ref().and_then(|edits| edits.parts_from(offset).first());
        edit.map_or(u64::MAX, |edit| edit.offset.0.saturating_sub(offset.0)).min(self.settled_from(offset))
    }

    fn image(&self) -> &Image {
        self.image.as_ref().expect("blocks are reached only through a mapping, which keeps their object alive")
    }
}

type InstructionBytes = [u8; MAX_INSTRUCTION_LENGTH];

/// What has to change before a piece is decoded.
#[derive(Debug)]
pub enum Renewal {
    /// These blocks are disassembled again. As a rule there are none.
    Of(Vec<BlockId>),
    /// All blocks are dropped.
    Whole,
}

#[derive(Debug)]
pub struct Blocks {
    blocks: Vec<Block>,
    /// By region and file offset.
    by_offset: FxHashMap<(u32, u32), BlockId>,
    pub(super) functions: MetFunctions,
    regions: Vec<Region>,
    region_indices: FxHashMap<RegionKey, u32>,
    /// How many pieces have been prepared for.
    pieces: u32,
    patches: Arc<Patches>,
    /// A block for each form that a patched instruction has taken, by its [`Exit::Patched`] block and its bytes.
    variants: FxHashMap<(BlockId, InstructionBytes), BlockId>,
    variant_bytes: FxHashMap<BlockId, InstructionBytes>,
    by_ip: IpCache,
    /// `None` unless instructions are being counted.
    pub(super) counts: Option<BlockCounts>,
}

impl Default for Blocks {
    fn default() -> Blocks {
        Blocks::watching(Interest::default())
    }
}

impl Blocks {
    pub fn watching(interest: Interest) -> Blocks {
        Blocks {
            blocks: Vec::new(),
            by_offset: FxHashMap::default(),
            functions: MetFunctions::new(interest),
            regions: Vec::new(),
            region_indices: FxHashMap::default(),
            pieces: 0,
            patches: Arc::default(),
            variants: FxHashMap::default(),
            variant_bytes: FxHashMap::default(),
            by_ip: IpCache::default(),
            counts: None,
        }
    }
}

impl Index<BlockId> for Blocks {
    type Output = Block;

    #[inline]
    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id.0 as usize]
    }
}

impl Blocks {
    /// What a piece with `patches` needs.
    pub fn renewal_for(&self, patches: &Patches) -> Renewal {
        let outdated = self.outdated_by(patches);
        let can_stay = self.blocks.len() <= MAX_BLOCKS && outdated.iter().all(|&id| self.can_mend(id));
        if can_stay { Renewal::Of(outdated) } else { Renewal::Whole }
    }

    /// Call this before each piece, with the piece's patches and what they need.
    pub fn prepare(&mut self, patches: &Arc<Patches>, renewal: &Renewal) {
        match renewal {
            Renewal::Of(outdated) => self.mend(patches, outdated),
            Renewal::Whole => {
                let fresh = Blocks::watching(self.functions.interest.clone());
                *self = Blocks { patches: Arc::clone(patches), counts: self.counts.take(), ..fresh };
            }
        }
        self.pieces = self.pieces.wrapping_add(1);
        if self.pieces.is_multiple_of(RELEASE_PERIOD) {
            for region in self.regions.iter_mut().filter(|region| region.object.strong_count() == 0) {
                region.object = Weak::new();
                region.image = None;
            }
        }
    }

    #[inline]
    pub fn functions(&self) -> &MetFunctions {
        &self.functions
    }

    #[inline]
    pub fn function(&self, id: BlockId) -> MetFunction {
        self.functions[self[id].number]
    }

    /// The block that starts at `position`.
    pub fn locate(&mut self, position: Position, view: View<'_>) -> Result<BlockId, Loss> {
        self.find(position, view).map_or_else(|| self.locate_uncached(position, view), Ok)
    }

    /// Like [`Blocks::locate`], without the reason for a failure.
    #[inline(always)]
    pub fn find(&mut self, position: Position, view: View<'_>) -> Option<BlockId> {
        self.by_ip.get(position, view).or_else(|| {
            let block = self.locate_uncached(position, view).ok()?;
            self.by_ip.insert(position, view, block);
            Some(block)
        })
    }

    #[cold]
    fn locate_uncached(&mut self, position: Position, view: View<'_>) -> Result<BlockId, Loss> {
        let Position { address, mode, guest } = position;
        let half = view.half(address.is_kernel());
        let space = Space::of(address.is_kernel(), guest.is_some());
        let mapping = half.mapping(address).ok_or_else(|| match space {
            Space::Kernel | Space::GuestUser | Space::GuestKernel if half.is_empty() => Loss::NoImage(space),
            _ => Loss::Unmapped(Address(address.0 & !0xfff), space),
        })?;
        let loss = |why: Unavailable| match why {
            Unavailable::NotFound => Loss::NoBytes(mapping.path.clone()),
            _ => Loss::Unusable(mapping.path.clone(), why),
        };
        let (object, placement) = mapping.code.as_ref().map_err(|&why| loss(why))?;
        let image = object.image().map_err(loss)?;
        let offset = mapping.offset_of(address);
        if !image.holds_together(offset, offset) || offset.0 > u32::MAX.into() {
            return Err(Loss::NoBytes(mapping.path.clone()));
        }
        let key = RegionKey { placement: *placement, mode, space, first_function: image.first_function };
        let region = *self.region_indices.entry(key).or_insert_with(|| {
            self.regions.push(Region {
                object_id: object.id,
                path: Arc::clone(&object.path),
                object: Weak::new(),
                image: None,
                placement: *placement,
                mode,
                space,
                is_snapshot: space == Space::User && mapping.is_snapshot(),
                edits: mapping.edits().cloned(),
                base: None,
            });
            self.regions.len() as u32 - 1
        });
        self.regions[region as usize].attach(object, image);
        self.regions[region as usize].base = Some((half.id, mapping.base()));
        let known = self.blocks.len();
        let id = self.block_at(region, offset);
        self.mark_endless(known);
        Ok(id)
    }

    /// Whether `id` is in a copy of a program's memory, which may not be what ran.
    pub fn is_snapshot(&self, id: BlockId) -> bool {
        self.regions[self[id].region as usize].is_snapshot
    }

    /// Whether the bytes before `id`, within its function, can be read as a call.
    pub fn follows_call(&self, id: BlockId) -> bool {
        /// Without its prefixes, a call has from two to seven bytes.
        const LENGTHS: std::ops::RangeInclusive<u32> = 2..=7;
        let Block { region, offset, place, .. } = self[id];
        let before = |length: u32| {
            let text = self.regions[region as usize].image().text(FileOffset(offset.0.checked_sub(length.into())?))?;
            text.bytes.get(..length as usize)
        };
        LENGTHS
            .filter(|&length| length <= place.offset)
            .filter_map(before)
            .any(|bytes| x86::is_call(bytes, self.mode(id)))
    }

    pub fn mode(&self, id: BlockId) -> Mode {
        self.regions[self[id].region as usize].mode
    }

    /// The block reached by taking the direct branch that ends `id`, or else by falling through.
    #[inline]
    pub fn successor(&mut self, id: BlockId, taken: bool) -> BlockId {
        match self[id].links[usize::from(taken)] {
            BlockId::UNLINKED => {
                let known = self.blocks.len();
                let next = self.link(id, taken);
                self.mark_endless(known);
                next
            }
            next => next,
        }
    }

    fn link(&mut self, id: BlockId, taken: bool) -> BlockId {
        let from = self[id];
        let skipped = if from.is_retpoline_call { x86::INLINE_CALL_LENGTH } else { 0 };
        let distance = i64::from(from.length) + if taken { from.displacement.into() } else { i64::from(skipped) };
        let offset = FileOffset(from.offset.0.wrapping_add_signed(distance));
        let image = self.regions[from.region as usize].image();
        // An instruction at the end of a snapshot of memory may go on in the next snapshot.
        let is_at_edge =
            image.has_holes() && image.text(offset).is_none_or(|text| text.bytes.len() <= MAX_INSTRUCTION_LENGTH);
        let next = if !is_at_edge && image.holds_together(from.offset, offset) && offset.0 <= u32::MAX.into() {
            self.block_at(from.region, offset)
        } else {
            let place = Place { offset: i32::MAX as u32, ..from.place };
            self.push(Block { number: from.number, ..empty_block(from.region, offset, place, Exit::Outside) })
        };
        self.blocks[id.0 as usize].links[usize::from(taken)] = next;
        next
    }

    /// Sets `is_endless` for the new blocks, which are those from index `first_new` on. It follows the flow from the
    /// first of them until that needs a packet or comes to a block that exists already.
    fn mark_endless(&mut self, first_new: usize) {
        let mut id = BlockId(first_new as u32);
        while let Some(taken) = self.blocks.get(id.0 as usize).and_then(Block::fixed_way) {
            let next = self.link(id, taken);
            if next.0 <= id.0 {
                let is_endless = next.0 as usize >= first_new || self[next].is_endless;
                for block in &mut self.blocks[first_new..] {
                    block.is_endless = is_endless;
                }
                return;
            }
            id = next;
        }
    }

    fn block_at(&mut self, region: u32, offset: FileOffset) -> BlockId {
        let next_id = BlockId(self.blocks.len() as u32);
        let id = *self.by_offset.entry((region, offset.0 as u32)).or_insert(next_id);
        if id == next_id {
            let block = self.disassemble(region, offset);
            self.push(block);
        }
        id
    }

    fn push(&mut self, block: Block) -> BlockId {
        // Reserve all that can ever be needed: untouched memory costs nothing, and doubling would copy.
        if self.blocks.len() == 1 << 14 {
            self.blocks.reserve(MAX_BLOCKS);
        }
        self.blocks.push(block);
        BlockId(self.blocks.len() as u32 - 1)
    }

    fn disassemble(&mut self, index: u32, offset: FileOffset) -> Block {
        let region = &self.regions[index as usize];
        let Some(text) = region.image().text(offset) else {
            let block = empty_block(index, offset, Place::default(), Exit::Undecodable(Undecodable::OutOfBytes));
            return Block {
                number: self.functions.meet(block.place.function, Role::Ordinary, false, false, || None),
                ..block
            };
        };
        let place = Place { function: text.place.function.in_space(region.space), ..text.place };
        let mut block = empty_block(index, offset, place, Exit::By(Class::Plain));
        let is_generated = region.image().memory().is_some() && !region.space.is_kernel();
        let describe = || region.object.upgrade()?.function(place.function);
        block.number = self.functions.meet(place.function, text.role, region.image().has_lines, is_generated, describe);
        block.is_entry = text.is_entry;
        if !text.role.is_scheduling() || place.offset == 0 {
            block.role = text.role;
        }
        let untouched = self.patches.untouched(region.object_id, offset).min(region.untouched_from(offset));
        let has_holes = region.image().has_holes();
        let mut reader = Reader::new(text.bytes, region.mode);
        let mut stack = if text.role.switches_stacks() { StackTop::Elsewhere } else { StackTop::Own };
        loop {
            let is_hole = has_holes && text.bytes[block.length.into()..].starts_with(&[0, 0]);
            let insn = if is_hole { Err(Undecodable::OutOfBytes) } else { reader.read() };
            let end = u64::from(block.length) + insn.map_or(MAX_INSTRUCTION_LENGTH as u64, |insn| insn.length.into());
            let is_patched = end > untouched;
            match insn {
                Ok(insn) if !is_patched => {
                    block.extend(insn, text.bytes);
                    // The kernel changes stacks all the time, but its threads are followed in another way.
                    block.switches_stack = stack.is_left_by(insn.class) && !region.space.is_kernel();
                    stack = stack.after(insn.stack);
                    // Only a RET or a short backward CALL can be part of an inline retpoline, so others need no look-up.
                    if insn.class == Class::Return || (-32..0).contains(&insn.displacement) {
                        let at = FileOffset(offset.0 + end - u64::from(insn.length));
                        if let Some(class) = region.image().class_in_inline_retpoline(at, insn.class) {
                            block.exit = Exit::By(class);
                            block.is_retpoline_call = class == Class::IndirectCall;
                        }
                    }
                }
                // A patched or undecodable instruction gets an empty block of its own.
                _ if block.instructions != 0 => return block,
                Err(why) if !is_patched => return Block { exit: Exit::Undecodable(why), ..block },
                _ => return Block { exit: Exit::Patched, ..block },
            }
            let leaves_function = usize::from(block.length) >= text.function_bytes;
            if block.exit != Exit::By(Class::Plain) || leaves_function || block.instructions == MAX_INSTRUCTIONS {
                return block;
            }
        }
    }

    /// Where `id` lies in `view`, from which it must have been reached.
    pub fn address(&mut self, id: BlockId, view: View<'_>) -> Address {
        let Block { region, offset, .. } = self[id];
        let region = &mut self.regions[region as usize];
        let space = view.half(region.space.is_kernel());
        let base = match region.base {
            Some((asked, base)) if asked == space.id => base,
            _ => {
                let base = space.base(region.placement).unwrap_or_default();
                region.base = Some((space.id, base));
                base
            }
        };
        match region.mode {
            Mode::Bits64 => base.plus(offset.0),
            Mode::Bits32 | Mode::Bits16 => Address(base.plus(offset.0).0 & u64::from(u32::MAX)),
        }
    }

    pub fn bytes(&self, id: BlockId) -> &[u8] {
        let block = &self[id];
        if self.is_variant(id) {
            return &self.variant_bytes[&id][..block.length.into()];
        }
        let text = self.regions[block.region as usize].image().text(block.offset);
        text.map_or(&[], |text| &text.bytes[..block.length.into()])
    }

    /// How many instructions make up the first `length` bytes of `id`; `None` unless another starts right after them.
    pub fn instructions_before(&self, id: BlockId, length: u64) -> Option<u8> {
        if length >= self[id].length.max(1).into() {
            return None;
        }
        let mut reader = Reader::new(self.bytes(id), self.mode(id));
        let mut count = 0;
        let mut covered = 0;
        while covered < length {
            covered += u64::from(reader.read().ok()?.length);
            count += 1;
        }
        (covered == length).then_some(count)
    }

    /// The object that holds `id`, and where.
    pub fn origin(&self, id: BlockId) -> (Arc<Path>, FileOffset) {
        (Arc::clone(&self.regions[self[id].region as usize].path), self[id].offset)
    }
}

fn empty_block(region: u32, offset: FileOffset, place: Place, exit: Exit) -> Block {
    Block {
        offset,
        region,
        displacement: 0,
        links: [BlockId::UNLINKED; 2],
        place,
        number: FunctionNumber::NONE,
        length: 0,
        last_length: 0,
        instructions: 0,
        exit,
        is_entry: false,
        is_endless: false,
        switches_stack: false,
        is_retpoline_call: false,
        role: Role::Ordinary,
    }
}
