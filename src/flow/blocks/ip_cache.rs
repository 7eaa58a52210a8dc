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
    context: IpContext,
    block: BlockId,
}

/// All else that a block depends on: the address space, whether it is a guest's, and the mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IpContext(u32);

impl IpContext {
    const NONE: IpContext = IpContext(u32::MAX);

    #[inline]
    pub fn new(position: Position, view: View<'_>) -> IpContext {
        IpContext(
            view.half(position.address.is_kernel()).id.0 << 3
                | u32::from(position.guest.is_some()) << 2
                | position.mode as u32,
        )
    }
}

#[derive(Debug)]
pub(super) struct IpCache(Box<Slots>);

impl Default for IpCache {
    fn default() -> IpCache {
        let empty = Slot { address: Address(0), context: IpContext::NONE, block: BlockId::UNLINKED };
        IpCache(vec![empty; 1 << SLOT_BITS].try_into().expect("the lengths agree"))
    }
}

impl IpCache {
    pub fn insert(&mut self, position: Position, view: View<'_>, block: BlockId) {
        let address = position.address;
        self.0[slot_of(address)] = Slot { address, context: IpContext::new(position, view), block };
    }

    #[inline]
    pub fn get(&self, position: Position, view: View<'_>) -> Option<BlockId> {
        let slot = self.0[slot_of(position.address)];
        (slot.address == position.address && slot.context == IpContext::new(position, view)).then_some(slot.block)
    }
}

#[inline]
fn slot_of(address: Address) -> usize {
    (address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}
