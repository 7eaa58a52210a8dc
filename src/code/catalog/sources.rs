//! What DWARF says of a catalog's code: lines, and the functions that were inlined.

use std::sync::Arc;
use std::time::SystemTime;

use super::source_cache::{Level, Rows};
use super::{Catalog, Located, find};
use crate::code::function::Function;
use crate::code::lines::{Lines, SourceFrame, SourceLine};
use crate::code::name::Name;
use crate::code::place::{CodeSite, FunctionId, Place};
use crate::code::role::Role;
use crate::stream::{Warning, printable};
use crate::units::{Address, FileOffset, ObjectAddress};
use crate::x86;

impl Catalog {
    /// Whether the function's object has DWARF, or lines from a jitdump.
    pub fn has_lines(&mut self, id: FunctionId) -> bool {
        self.try_locate(id).is_some_and(|located| located.image.has_lines)
    }

    /// When the file that holds the function was written, or else when it was copied.
    pub fn build_time(&mut self, id: FunctionId) -> Option<SystemTime> {
        self.try_locate(id)?.object.file()?.metadata().ok()?.modified().ok()
    }

    /// What has cost names or lines so far.
    pub fn flaws(&self) -> Vec<Warning> {
        let objects = self.unloaded.iter().chain(self.by_first_function.values());
        let cut = objects.filter(|object| object.loaded_image().is_some_and(|image| image.is_cut_short));
        let of_dwarf = self.sources.lines.values().flatten().flat_map(|lines| lines.info.flaws.borrow().clone());
        cut.map(|object| Warning::cut_short(&object.path)).chain(of_dwarf).collect()
    }

    /// The innermost first; none without debug information.
    pub fn source(&mut self, place: Place) -> Vec<SourceFrame> {
        self.try_locate(place.function);
        let Some(Located { object, image, index }) = find(&self.by_first_function, place.function) else {
            return Vec::new();
        };
        let address = ObjectAddress(image.functions.range(index).start.0.wrapping_add_signed(place.signed_offset()));
        if let Some((file, number)) = image.memory().and_then(|memory| memory.line_at(FileOffset(address.0))) {
            let line = SourceLine { file: printable(file.as_bytes()).into(), number };
            return vec![SourceFrame { function: None, line: Some(line).filter(|_| number != 0) }];
        }
        let lines = self.sources.lines.entry(object.id).or_insert_with(|| object.debug_info().map(Lines::new));
        lines.as_mut().map_or_else(Vec::new, |lines| lines.frames(address))
    }

    /// Whether it is the body of a Rust `async fn`. `None` without debug information.
    pub fn is_async_body(&mut self, function: FunctionId) -> Option<bool> {
        self.source(Place { function, offset: 0 });
        let Located { object, image, index } = find(&self.by_first_function, function)?;
        self.sources.lines.get(&object.id)?.as_ref()?.is_async_body(image.functions.range(index).start)
    }

    /// The real function, and then each that was inlined into the one before and is not hidden.
    pub fn levels(&mut self, place: Place) -> Vec<Level> {
        let mut frames = self.source(place);
        let mut levels = vec![Level { function: place.function, line: frames.pop().and_then(|frame| frame.line) }];
        for SourceFrame { function, line } in frames.into_iter().rev() {
            let inlined = function.and_then(|name| self.inlined(&name, place.function));
            levels.extend(inlined.filter(|&id| !self.function(id).is_hidden).map(|function| Level { function, line }));
        }
        levels
    }

    /// The levels of each row of instructions in `site` that share them, with how many those are.
    /// A site without instructions has the levels of its offset.
    pub fn levels_in(&mut self, function: FunctionId, site: CodeSite) -> Rows {
        if let Some(known) = self.sources.sites.get(&(function, site)) {
            return Arc::clone(known);
        }
        let (bytes, mode) = self.text(function);
        let instructions = x86::instructions(Address(0), bytes.get(site.offset as usize..).unwrap_or_default(), mode);
        let mut offsets: Vec<u32> =
            instructions.take(site.instructions.into()).map(|(at, _)| site.offset + at.0 as u32).collect();
        // Code that has been let go still has to add up.
        offsets.resize(site.instructions.max(1).into(), site.offset);
        let all: Vec<Vec<Level>> = offsets.into_iter().map(|offset| self.levels(Place { function, offset })).collect();
        let row = |same: &[Vec<Level>]| (same[0].clone(), site.instructions.min(same.len() as u8));
        Arc::clone(self.sources.sites.entry((function, site)).or_insert(all.chunk_by(|a, b| a == b).map(row).collect()))
    }

    /// The function called `name` that was inlined into `host`. `None` if there are too many.
    fn inlined(&mut self, name: &Name, host: FunctionId) -> Option<FunctionId> {
        let key = (self.try_locate(host)?.object.id, host.space(), Arc::clone(&name.text));
        if let Some(&known) = self.sources.inlined_ids.get(&key) {
            return Some(known);
        }
        let id = FunctionId::inlined(self.sources.inlined.len(), host.space())?;
        let host = self.function(host);
        let function = Function {
            name: name.clone(),
            aliases: Vec::new(),
            object: host.object.clone(),
            address: ObjectAddress(0),
            section: None,
            role: Role::Ordinary,
            is_cold_part: false,
            is_inlined: true,
            is_hidden: false,
            ..**host
        };
        self.sources.inlined.push(self.with_visibility(function).into());
        Some(*self.sources.inlined_ids.entry(key).or_insert(id))
    }
}
