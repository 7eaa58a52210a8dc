//! Where one pass gets its pieces, and its callers.

use super::index::Index;
use super::picker::{Earlier, Picker};
use super::read::Records;
use super::sequence;
use super::sequence::{Grain, Sequenced, Skipper};
use super::work::Work;
use crate::code::Library;
use crate::profile::{Hindsight, RegionMap, Starts};
use crate::stacks::Selection;
use crate::stream::{Record, Setup};

pub enum Feed<'a> {
    Records { records: Records<'a>, library: Library, callers: CallersFrom<'a> },
    Index(&'a Index, &'a Work),
}

/// How hard a pass over records looks for callers.
#[derive(Clone, Copy)]
pub enum CallersFrom<'a> {
    /// The selected flow alone.
    Selection,
    /// The flow before the selected time too.
    EarlierFlow,
    /// That, and an index if any stay unknown. The index must have the pass's grain, and its library.
    Index(&'a (dyn Fn() -> &'a Starts + Sync)),
}

impl<'a> Feed<'a> {
    /// For a stream that can be read only once.
    pub fn once(records: impl Iterator<Item = Record> + Send + 'a) -> Feed<'a> {
        Feed::Records { records: Box::new(records), library: Library::default(), callers: CallersFrom::EarlierFlow }
    }

    pub(super) fn index(&self) -> Option<&'a Index> {
        if let Feed::Index(index, _) = self { Some(index) } else { None }
    }

    pub(super) fn hindsight(&self) -> Hindsight<'a> {
        match *self {
            Feed::Index(index, _) => Hindsight::Known(&index.starts),
            Feed::Records { callers: CallersFrom::Index(find), .. } => Hindsight::OnDemand(find),
            Feed::Records { .. } => Hindsight::None,
        }
    }

    /// Calls `consume` with what `selection` needs, for as long as it returns true.
    /// An index leaves out the trace of each piece that lies `outside`.
    pub(super) fn run(
        self,
        (setup, selection): (&Setup, &Selection),
        (grain, skipper): (Grain, Option<Skipper>),
        outside: Option<&RegionMap<'_>>,
        mut consume: impl FnMut(Sequenced) -> bool,
    ) {
        match self {
            Feed::Index(index, work) => index.replay((setup, selection), outside, work, consume),
            Feed::Records { records, library, callers } => {
                let earlier = if let CallersFrom::Selection = callers { Earlier::Skipped } else { Earlier::Followed };
                let mut picker = Picker::new(setup, selection, earlier);
                sequence::run(setup, records, library, grain, skipper, |next| {
                    picker.pick(next).is_none_or(&mut consume)
                });
            }
        }
    }
}
