//! What the scanner remembers from packet to packet.

use super::period::{Cursor, Guest};
use crate::units::Address;
use crate::x86::Mode;

/// What the next IP packet means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pending {
    Nothing,
    /// No whole address has been seen, so IP packets and TNT bits cannot be placed.
    FirstAddress,
    /// Inside a PSB+, with the address of its FUP.
    Status(Option<Address>),
    /// The next FUP only says where the packet before it happened.
    Location,
    /// The next FUP says where this value was written.
    Write(u64),
    /// The next FUP says where a transaction was aborted.
    Abort,
    /// A FUP has said where the flow was interrupted; a TIP or TIP.PGD says where it went.
    Destination {
        from: Address,
        is_abort: bool,
    },
    /// After an overflow, a FUP says where the flow goes on.
    Resumption,
}

/// The state that packets have announced. It takes effect at the next address.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Machine {
    pub(super) mode: Mode,
    pub(super) guest: Option<Guest>,
    pub(super) in_guest: bool,
    pub(super) cr3: u64,
    pub(super) vmcs: u64,
    /// Where in the period the last PIP came.
    pub(super) paged_at: Option<Cursor>,
}
