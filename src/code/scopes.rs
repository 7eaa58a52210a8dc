//! Spells out the name of a C++ function that has no symbol, such as a lambda or a template that was given one.

use gimli::{AttributeValue, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::dwarf::Bytes;

/// Bounds the references that are followed, which damaged DWARF can make endless.
const MAX_HOPS: usize = 32;

/// The namespace, type or function in which each of those is declared, within one unit.
pub struct Scopes(FxHashMap<UnitOffset, UnitOffset>);

impl Scopes {
    pub fn of(unit: UnitRef<'_, Bytes>) -> Scopes {
        use gimli::{DW_TAG_class_type, DW_TAG_namespace, DW_TAG_structure_type, DW_TAG_subprogram, DW_TAG_union_type};
        let kinds = [DW_TAG_namespace, DW_TAG_class_type, DW_TAG_structure_type, DW_TAG_union_type, DW_TAG_subprogram];
        let mut parents = FxHashMap::default();
        let mut open = Vec::new();
        let mut entries = unit.entries();
        while let Ok(Some(entry)) = entries.next_dfs() {
            open.truncate(open.partition_point(|&(depth, _)| depth < entry.depth()));
            if kinds.contains(&entry.tag()) {
                parents.extend(open.last().map(|&(_, parent)| (entry.offset(), parent)));
                open.push((entry.depth(), entry.offset()));
            }
        }
        Scopes(parents)
    }

    /// The name of the function at `offset`, after those of its scopes. `None` if it is declared in another unit.
    pub fn qualified_name(&self, unit: UnitRef<'_, Bytes>, offset: UnitOffset) -> Option<Vec<u8>> {
        let mut parts = Vec::new();
        let mut next = Some(offset);
        for _ in 0..MAX_HOPS {
            let Some(offset) = next else { break };
            let entry = unit.entry(offset).ok()?;
            let declaration = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
            match declaration.into_iter().find_map(|attribute| entry.attr_value(attribute)) {
                Some(AttributeValue::UnitRef(declaration)) => next = Some(declaration),
                Some(_) => return None,
                None => {
                    let line = entry.attr_value(gimli::DW_AT_decl_line).and_then(|line| line.udata_value());
                    parts.push(match entry.attr_value(gimli::DW_AT_name) {
                        Some(name) => unit.attr_string(name).ok()?.to_vec(),
                        None if entry.tag() == gimli::DW_TAG_namespace => b"(anonymous namespace)".to_vec(),
                        None => line.map_or("{lambda}".into(), |line| format!("{{lambda@{line}}}")).into_bytes(),
                    });
                    next = self.0.get(&offset).copied();
                }
            }
        }
        parts.reverse();
        Some(parts.join(&b"::"[..]))
    }
}
