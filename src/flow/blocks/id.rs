//! The number of a block within one decoder.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BlockId(pub u32);

impl BlockId {
    pub(super) const UNLINKED: BlockId = BlockId(u32::MAX);
}
