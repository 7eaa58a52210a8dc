//! What was in memory and when, and what it is called.

mod catalog;
mod debug;
mod elf;
mod functions;
mod identify;
mod image;
pub mod jit;
pub mod kernel;
mod lines;
pub mod module;
mod patches;
mod space;

pub use catalog::{Catalog, Function, Pattern};
pub use debug::find_debug_file;
pub use elf::{Extent, Headers};
pub use identify::{identify, open_regular, own_vdso};
pub use image::{FunctionId, Image, Library, Object, ObjectId, Place, Role, Space};
pub use lines::SourceFrame;
pub use patches::Patches;
pub use space::{AddressSpace, Placement, SpaceId, View};
