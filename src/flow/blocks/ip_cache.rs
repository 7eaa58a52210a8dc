//! Remembers the blocks at the IPs that packets have given.

use super::BlockId;
use crate::code::View;
use crate::pt::scan::Position;
use crate::units::Address;

const SLOT_BITS: u32 = 14;
type Slots = [Slot; 1 << SLOT_BITS];

#[derive(Clone, Copy, Debug)]
struct Slot {
    address: Address,
    context: Context,
    block: BlockId,
}

/// All else that a block depends on: the address space, whether it is a guest's, and the mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Context(u32);

impl Context {
    const NONE: Context = Context(u32::MAX);

    #[inline]
    fn new(position: Position, view: View<'_>, is_kernel: bool) -> Context {
        Context(view.half(is_kernel).id.0 << 3 | u32::from(position.guest.is_some()) << 2 | position.mode as u32)
    }
}

#[derive(Debug)]
pub(super) struct IpCache(Box<Slots>);

impl Default for IpCache {
    fn default() -> IpCache {
        let empty = Slot { address: Address(0), context: Context::NONE, block: BlockId::UNLINKED };
        IpCache(vec![empty; 1 << SLOT_BITS].try_into().expect("the lengths agree"))
    }
}

impl IpCache {
    pub fn insert(&mut self, position: Position, view: View<'_>, block: BlockId) {
        let address = position.address;
        self.0[slot_of(address)] = Slot { address, context: Context::new(position, view, address.is_kernel()), block };
    }

    #[inline]
    pub fn seen_from(&self, position: Position, view: View<'_>) -> KnownIps<'_> {
        KnownIps { slots: &self.0, contexts: [false, true].map(|is_kernel| Context::new(position, view, is_kernel)) }
    }
}

/// The cache, for one view and one mode.
#[derive(Clone, Copy, Debug)]
pub struct KnownIps<'a> {
    slots: &'a Slots,
    /// For the lower half of the addresses, and for the upper.
    contexts: [Context; 2],
}

impl KnownIps<'_> {
    #[inline]
    pub fn block_at(&self, address: Address) -> Option<BlockId> {
        let slot = self.slots[slot_of(address)];
        let context = self.contexts[usize::from(address.is_kernel())];
        (slot.address == address && slot.context == context).then_some(slot.block)
    }
}

#[inline]
fn slot_of(address: Address) -> usize {
    (address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}
