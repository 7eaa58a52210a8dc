//! What was in memory and when, and what it is called.

mod absence;
mod catalog;
mod debug;
mod discarded;
mod dwarf;
mod elf;
mod files;
mod function;
mod functions;
mod go_symbols;
mod identify;
mod image;
mod inline_retpoline;
pub mod jit;
pub mod kernel;
pub mod kernel_names;
mod language;
mod lines;
pub mod module;
mod name;
mod object;
mod outline;
mod patches;
mod pattern;
mod place;
mod plt;
mod reentry;
mod role;
mod scopes;
mod script;
mod short_names;
mod space;
mod spelling;
mod supplement;
mod visibility;

pub use absence::Absence;
pub use catalog::{Catalog, Level};
pub use debug::{
    checksum, find_cached_debug_file, find_debug_file, find_debug_file_by, find_debug_file_in_stores, find_in_stores,
    first_that_belongs, lacks_debug_info, path_by_build_id,
};
pub use dwarf::split_files;
pub use elf::{Extent, Headers};
pub use files::{NamedFile, first_available, open_regular};
pub use function::Function;
pub use identify::{content_hash, goes_by, identify, memory_file, own_vdso};
pub use image::Image;
pub use language::Language;
pub use lines::{SourceFrame, SourceLine};
pub use name::Name;
pub use object::{Library, Object, ObjectId};
pub use patches::Patches;
pub use pattern::Pattern;
pub use place::{CodeSite, FunctionId, Place, Space};
pub use reentry::reentry_hazard;
pub use role::{Go, Role};
pub use short_names::short_names;
pub use space::{AddressSpace, Mapping, Placement, SpaceId, View};
pub use supplement::SupplementLink;
pub use visibility::Visibility;
