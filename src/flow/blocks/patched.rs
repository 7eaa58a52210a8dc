//! Keeps blocks true to changes in their text.

use std::sync::Arc;

use super::{Block, BlockId, Blocks, Exit, MAX_INSTRUCTION_LENGTH};
use crate::code::Patches;
use crate::units::Tsc;
use crate::x86::Reader;

impl Blocks {
    /// The block of the one instruction that the patched block `id` stood for at `time`.
    pub fn variant(&mut self, id: BlockId, time: Tsc) -> BlockId {
        let patched = self[id];
        let region = &self.regions[patched.region as usize];
        let copied = region.image().text(patched.offset).map_or(&[][..], |text| text.bytes);
        let length = copied.len().min(MAX_INSTRUCTION_LENGTH);
        let mut bytes = [0; MAX_INSTRUCTION_LENGTH];
        bytes[..length].copy_from_slice(&copied[..length]);
        self.patches.apply(region.object_id, patched.offset, &mut bytes, time);
        let edits = region.edits.iter().flat_map(|edits| edits.parts_from(patched.offset));
        for edit in edits.take_while(|edit| edit.offset.0 < patched.offset.0 + length as u64) {
            let (in_edit, in_bytes) =
                (patched.offset.0.saturating_sub(edit.offset.0), edit.offset.0.saturating_sub(patched.offset.0));
            bytes[in_bytes as usize..]
                .iter_mut()
                .zip(&edit.bytes[(in_edit as usize).min(edit.bytes.len())..])
                .for_each(|(byte, &new)| *byte = new);
        }
        if let Some(&variant) = self.variants.get(&(id, bytes)) {
            return variant;
        }
        let mut block = patched;
        let insn = Reader::new(&bytes, region.mode).read();
        let length = insn.map_or(MAX_INSTRUCTION_LENGTH as u64, |insn| insn.length.into());
        match insn {
            _ if length > region.settled_from(patched.offset) => block.exit = Exit::Unsettled,
            Ok(insn) => block.extend(insn, &bytes),
            Err(why) => block.exit = Exit::Undecodable(why),
        }
        let variant = self.push(block);
        self.variants.insert((id, bytes), variant);
        self.variant_bytes.insert(variant, bytes);
        variant
    }

    pub fn is_variant(&self, id: BlockId) -> bool {
        !self.variant_bytes.is_empty() && self.variant_bytes.contains_key(&id)
    }

    /// The blocks with bytes that `patches` change for the first time.
    pub(super) fn outdated_by(&self, patches: &Patches) -> Vec<BlockId> {
        if patches.extent <= self.patches.extent {
            return Vec::new();
        }
        let is_hit = |block: &Block| {
            let length = match block.exit {
                Exit::By(_) => block.length.into(),
                Exit::Undecodable(_) => MAX_INSTRUCTION_LENGTH as u64,
                Exit::Outside | Exit::Patched | Exit::Unsettled => return false,
            };
            patches.untouched(self.regions[block.region as usize].object_id, block.offset) < length
        };
        (0..self.blocks.len() as u32).map(BlockId).filter(|&id| is_hit(&self[id]) && !self.is_variant(id)).collect()
    }

    /// Whether an outdated block can be disassembled again in its place. Other blocks say that they lead into an
    /// endless one.
    pub(super) fn can_mend(&self, id: BlockId) -> bool {
        !self[id].is_endless && self.regions[self[id].region as usize].image.is_some()
    }

    /// Takes on `patches`. The `outdated` blocks keep their ids and their starts, so whatever leads to them stays true.
    pub(super) fn mend(&mut self, patches: &Arc<Patches>, outdated: &[BlockId]) {
        if patches.version > self.patches.version {
            self.patches = Arc::clone(patches);
        }
        for &id in outdated {
            self.blocks[id.0 as usize] = self.disassemble(self[id].region, self[id].offset);
        }
    }
}
