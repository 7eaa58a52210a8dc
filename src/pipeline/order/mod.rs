//! All ordering by time: of side-band records before decoding, and of the rings' flow after it.

mod flow;
mod sideband;

pub use flow::{Due, FlowOrder, MAX_HELD};
pub use sideband::SidebandOrder;
