//! Chooses the places in one object at which probes time the named functions.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::code::{Function, Object, Pattern, Space};
use crate::units::FileOffset;

/// Each is defined by a request of its own, while the target waits.
const MAX_SITES: usize = 64;

/// A function whose calls are timed.
#[derive(Debug)]
pub struct Timed {
    pub function: Arc<Function>,
    pub loops_to_entry: bool,
    /// Whether another function can go on in its frame.
    pub has_tail_call: bool,
}

/// What it means when the flow comes to a probe. One instruction can be several of these, in this order.
#[derive(Clone, Debug, Default)]
pub struct Site {
    /// A call may just have returned to it.
    pub is_return_site: bool,
    pub enters: Option<Arc<Timed>>,
    pub is_return: bool,
    /// Whether calls are told apart by their goroutine, since Go moves its stacks.
    pub is_go: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub sites: BTreeMap<FileOffset, Site>,
    /// Without these, more calls have to be settled by decoding. They are wanted in this order, each list whole.
    further: [Vec<(FileOffset, Site)>; 2],
}

impl Plan {
    /// It has no sites if `pattern` names nothing in `object`. The error says why probes cannot serve.
    pub fn of(object: &Object, pattern: &Pattern, space: Space) -> Result<Plan, String> {
        let mut plan = Plan::default();
        let Ok(image) = object.image() else { return Ok(plan) };
        let found = object.search(pattern).into_iter().filter(|(function, _)| !function.is_cold_part);
        for (function, range) in found.filter(|(function, _)| !function.is_plt_stub()) {
            let outline = image.outline(&function, range.start);
            let outline = outline.ok_or_else(|| format!("{} has bytes that are no instructions", function.label()))?;
            let blank = Site { is_go: outline.is_go, ..Site::default() };
            let has_tail_call = outline.has_hidden_exit || !outline.tail_returns.is_empty();
            let function = Arc::new(Function { space, ..function });
            let timed = Arc::new(Timed { function, loops_to_entry: outline.loops_to_entry, has_tail_call });
            plan.add([(outline.entry, Site { enters: Some(timed), ..blank.clone() })]);
            let returns =
                |offsets: Vec<_>| offsets.into_iter().map(|at| (at, Site { is_return: true, ..blank.clone() }));
            plan.add(returns(outline.returns));
            plan.further[0].extend(returns(outline.tail_returns));
            if has_tail_call && !outline.is_go {
                let site = Site { is_return_site: true, ..Site::default() };
                plan.further[1].extend(image.return_sites(range.start).into_iter().map(|at| (at, site.clone())));
            }
            if plan.sites.len() > MAX_SITES {
                return Err(format!("{} names code with more than {MAX_SITES} entries and exits", pattern.text));
            }
        }
        Ok(plan)
    }

    fn add(&mut self, sites: impl IntoIterator<Item = (FileOffset, Site)>) {
        for (offset, site) in sites {
            let old = self.sites.entry(offset).or_default();
            old.is_return_site |= site.is_return_site;
            old.enters = old.enters.take().or(site.enters);
            old.is_return |= site.is_return;
            old.is_go |= site.is_go;
        }
    }

    /// With the further sites for which there is room: among the `breakpoints` if it has so few, or else at all.
    pub fn filled(mut self, breakpoints: usize) -> Plan {
        let room = if self.sites.len() <= breakpoints { breakpoints } else { MAX_SITES };
        for sites in std::mem::take(&mut self.further) {
            if self.sites.len() + sites.len() <= room {
                self.add(sites);
            }
        }
        self
    }

    pub fn functions(&self) -> impl Iterator<Item = &Arc<Function>> {
        self.sites.values().filter_map(|site| Some(&site.enters.as_ref()?.function))
    }
}
