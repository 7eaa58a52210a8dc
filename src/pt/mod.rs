//! The Intel PT packet format: parsing, scanning, encoding, configuration and time. No I/O.

pub mod clock;
pub mod config;
pub mod encode;
pub mod errata;
pub mod packet;
pub mod scan;
pub mod sync;
