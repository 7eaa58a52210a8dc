//! What was in memory and when, and what it is called.

mod catalog;
mod debug;
mod elf;
mod files;
mod functions;
mod identify;
mod image;
pub mod jit;
pub mod kernel;
mod lines;
pub mod module;
mod object;
mod patches;
mod place;
mod role;
mod space;

pub use catalog::{Catalog, Function, Pattern};
pub use debug::{find_debug_file, first_that_belongs};
pub use elf::{Extent, Headers};
pub use files::{NamedFile, first_available, open_regular};
pub use identify::{identify, own_vdso};
pub use image::Image;
pub use lines::SourceFrame;
pub use object::{Library, Object, ObjectId};
pub use patches::Patches;
pub use place::{FunctionId, Place, Space};
pub use role::{Go, Role};
pub use space::{AddressSpace, Mapping, Placement, SpaceId, View};
