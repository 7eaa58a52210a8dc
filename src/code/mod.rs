//! What was in memory and when, and what it is called.

mod catalog;
mod elf;
mod functions;
mod identify;
mod image;
mod space;

pub use catalog::Catalog;
pub use identify::{identify, open_regular, own_vdso};
pub use image::{FunctionId, Image, Library, Object, Place};
pub use space::{AddressSpace, Placement, SpaceId};
