//! Straight-line code, disassembled on first use.
//!
//! Blocks are keyed by object and file offset, so all processes share them wherever they load the code.

use std::ops::Index;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::sink::Loss;
use crate::code::{AddressSpace, Image, Object, Place, Placement, SpaceId};
use crate::pt::scan::Position;
use crate::units::{Address, FileOffset};
use crate::x86::{Class, Mode, Reader, Undecodable};

const MAX_INSTRUCTIONS: u8 = 100;
/// Past this many blocks, a decoder starts afresh.
const MAX_BLOCKS: usize = 1 << 20;
const TARGET_CACHE_BITS: u32 = 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockId(pub u32);

impl BlockId {
    const UNLINKED: BlockId = BlockId(u32::MAX);
}

/// How a block ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// With an instruction of this class.
    By(Class),
    /// The block is empty, because its bytes are no instruction.
    Undecodable(Undecodable),
    /// The block is empty, and stands for a target outside its object, which only an address space can resolve.
    Outside,
}

/// Instructions of one function, of which only the last can branch.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    offset: FileOffset,
    region: u32,
    displacement: i32,
    /// Where falling through and where branching lead.
    links: [BlockId; 2],
    pub place: Place,
    pub length: u16,
    pub last_length: u8,
    pub instructions: u8,
    pub exit: Exit,
    /// Whether arriving here from another function counts as a call.
    pub is_entry: bool,
    /// Whether the flow from here loops without ever needing a packet.
    pub is_endless: bool,
}

impl Block {
    /// Whether the flow must take the branch or must fall through; `None` if the trace decides.
    pub fn fixed_way(&self) -> Option<bool> {
        match self.exit {
            Exit::By(Class::Plain | Class::CallNext) => Some(false),
            Exit::By(Class::Jump | Class::Call) => Some(true),
            _ => None,
        }
    }

    pub fn in_same_object(&self, other: &Block) -> bool {
        self.region == other.region
    }
}

/// A placed object, read as code of one width.
#[derive(Debug)]
struct Region {
    object: Arc<Object>,
    placement: Placement,
    mode: Mode,
    /// Where it lies in the address space that asked last.
    base: Option<(SpaceId, Address)>,
}

impl Region {
    fn image(&self) -> &Image {
        self.object.image().expect("a region is made only for an object that has loaded")
    }
}

#[derive(Clone, Copy, Debug)]
struct CachedTarget {
    address: Address,
    space_and_mode: u32,
    block: BlockId,
}

#[derive(Debug)]
pub struct Blocks {
    blocks: Vec<Block>,
    by_offset: FxHashMap<(u32, u32), BlockId>,
    regions: Vec<Region>,
    by_placement: FxHashMap<(Placement, Mode), u32>,
    targets: Box<[CachedTarget; 1 << TARGET_CACHE_BITS]>,
}

impl Default for Blocks {
    fn default() -> Blocks {
        let empty = CachedTarget { address: Address(0), space_and_mode: u32::MAX, block: BlockId::UNLINKED };
        Blocks {
            blocks: Vec::new(),
            by_offset: FxHashMap::default(),
            regions: Vec::new(),
            by_placement: FxHashMap::default(),
            targets: vec![empty; 1 << TARGET_CACHE_BITS].try_into().expect("the lengths agree"),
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
    pub fn is_full(&self) -> bool {
        self.blocks.len() > MAX_BLOCKS
    }

    /// The block that starts at `position`.
    pub fn locate(&mut self, position: Position, space: &AddressSpace) -> Result<BlockId, Loss> {
        self.find(position, space).map_or_else(|| self.locate_uncached(position, space), Ok)
    }

    /// As [`Blocks::locate`], without the reason for a failure.
    #[inline(always)]
    pub fn find(&mut self, position: Position, space: &AddressSpace) -> Option<BlockId> {
        let slot = (position.address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TARGET_CACHE_BITS)) as usize;
        let space_and_mode = space.id.0 << 2 | position.mode as u32;
        let cached = self.targets[slot];
        if cached.address == position.address && cached.space_and_mode == space_and_mode {
            return Some(cached.block);
        }
        let block = self.locate_uncached(position, space).ok()?;
        self.targets[slot] = CachedTarget { address: position.address, space_and_mode, block };
        Some(block)
    }

    #[cold]
    fn locate_uncached(&mut self, position: Position, space: &AddressSpace) -> Result<BlockId, Loss> {
        let page = Address(position.address.0 & !0xfff);
        let mapping = space.mapping(position.address).ok_or(Loss::Unmapped(page))?;
        let (no_bytes, offset) = (|| Loss::NoBytes(mapping.path.clone()), mapping.offset_of(position.address));
        let (object, placement) = mapping.code.as_ref().ok_or_else(no_bytes)?;
        if object.is_wrong_build() {
            return Err(Loss::WrongBuild(mapping.path.clone()));
        }
        if !object.image().is_some_and(|image| image.holds_together(offset, offset)) || offset.0 > u32::MAX.into() {
            return Err(no_bytes());
        }
        let region = *self.by_placement.entry((*placement, position.mode)).or_insert_with(|| {
            let object = Arc::clone(object);
            self.regions.push(Region { object, placement: *placement, mode: position.mode, base: None });
            self.regions.len() as u32 - 1
        });
        let known = self.blocks.len();
        let id = self.block_at(region, offset);
        self.mark_endless(known);
        Ok(id)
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
        let distance = i64::from(from.length) + if taken { from.displacement.into() } else { 0 };
        let offset = FileOffset(from.offset.0.wrapping_add_signed(distance));
        let image = self.regions[from.region as usize].image();
        let next = if image.holds_together(from.offset, offset) && offset.0 <= u32::MAX.into() {
            self.block_at(from.region, offset)
        } else {
            let place = Place { offset: u32::MAX, ..from.place };
            self.push(empty_block(from.region, offset, place, Exit::Outside))
        };
        self.blocks[id.0 as usize].links[usize::from(taken)] = next;
        next
    }

    /// Follows the flow from the newest block for as long as it needs no packet, to see whether
    /// it ever will. Blocks from `first_new` on have not been examined.
    fn mark_endless(&mut self, first_new: usize) {
        let mut id = BlockId(first_new as u32);
        while let Some(taken) = self.blocks.get(id.0 as usize).and_then(Block::fixed_way) {
            let next = self.link(id, taken);
            if next.0 <= id.0 {
                let is_endless = next.0 as usize >= first_new || self[next].is_endless;
                return self.blocks[first_new..].iter_mut().for_each(|block| block.is_endless = is_endless);
            }
            id = next;
        }
    }

    fn block_at(&mut self, region: u32, offset: FileOffset) -> BlockId {
        let next_id = BlockId(self.blocks.len() as u32);
        let id = *self.by_offset.entry((region, offset.0 as u32)).or_insert(next_id);
        if id == next_id {
            self.push(self.disassemble(region, offset));
        }
        id
    }

    fn push(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        BlockId(self.blocks.len() as u32 - 1)
    }

    fn disassemble(&self, region: u32, offset: FileOffset) -> Block {
        let (image, mode) = (self.regions[region as usize].image(), self.regions[region as usize].mode);
        let Some(text) = image.text(offset) else {
            return empty_block(region, offset, Place::default(), Exit::Undecodable(Undecodable::OutOfBytes));
        };
        let mut block = empty_block(region, offset, text.place, Exit::By(Class::Plain));
        block.is_entry = text.is_entry;
        let mut reader = Reader::new(text.bytes, mode);
        loop {
            match reader.read() {
                Ok(insn) => {
                    block.length += u16::from(insn.length);
                    block.instructions += 1;
                    (block.last_length, block.displacement) = (insn.length, insn.displacement);
                    block.exit = Exit::By(insn.class);
                }
                Err(why) if block.instructions == 0 => return Block { exit: Exit::Undecodable(why), ..block },
                Err(_) => return block,
            }
            let leaves_function = usize::from(block.length) >= text.function_bytes;
            if block.exit != Exit::By(Class::Plain) || leaves_function || block.instructions == MAX_INSTRUCTIONS {
                return block;
            }
        }
    }

    /// Where `id` lies in `space`, from which it must have been reached.
    pub fn position(&mut self, id: BlockId, space: &AddressSpace) -> Position {
        let Block { region, offset, .. } = self[id];
        let region = &mut self.regions[region as usize];
        let base = match region.base {
            Some((asked, base)) if asked == space.id => base,
            _ => region.base.insert((space.id, space.base(region.placement).unwrap_or_default())).1,
        };
        let address = match region.mode {
            Mode::Bits64 => base.plus(offset.0),
            Mode::Bits32 | Mode::Bits16 => Address(base.plus(offset.0).0 & u64::from(u32::MAX)),
        };
        Position { address, mode: region.mode }
    }

    pub fn bytes(&self, id: BlockId) -> &[u8] {
        let block = &self[id];
        let text = self.regions[block.region as usize].image().text(block.offset);
        text.map_or(&[], |text| &text.bytes[..block.length.into()])
    }

    /// How many instructions make up the first `length` bytes of `id`; `None` unless one starts there.
    pub fn instructions_before(&self, id: BlockId, length: u64) -> Option<u8> {
        if length >= self[id].length.max(1).into() {
            return None;
        }
        let mut reader = Reader::new(self.bytes(id), self.regions[self[id].region as usize].mode);
        let (mut count, mut covered) = (0, 0);
        while covered < length {
            (count, covered) = (count + 1, covered + u64::from(reader.read().ok()?.length));
        }
        (covered == length).then_some(count)
    }

    /// The object that holds `id`, and where.
    pub fn origin(&self, id: BlockId) -> (Arc<Path>, FileOffset) {
        (self.regions[self[id].region as usize].object.path.as_path().into(), self[id].offset)
    }
}

fn empty_block(region: u32, offset: FileOffset, place: Place, exit: Exit) -> Block {
    Block {
        offset,
        region,
        displacement: 0,
        links: [BlockId::UNLINKED; 2],
        place,
        length: 0,
        last_length: 0,
        instructions: 0,
        exit,
        is_entry: false,
        is_endless: false,
    }
}
