//! All ordering by time: of side-band records before decoding, and of the rings' flow after it.

mod sideband;

pub use sideband::SidebandOrder;
