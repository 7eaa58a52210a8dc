//! Address spaces that can still grow after trace has been assigned to them.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use crate::code::{AddressSpace, Mapping, SpaceId};
use crate::stream::Map;
use crate::units::Nanos;

/// An address space for as long as mappings are only added to it. Clones share it.
///
/// Timestamps in the trace lag, so code can seem to run before it was mapped. Trace from earlier in an
/// epoch therefore sees the later mappings too.
#[derive(Clone, Debug)]
pub struct Epoch(Rc<RefCell<Arc<AddressSpace>>>);

/// All the code that a thread can run.
#[derive(Clone, Debug)]
pub struct Epochs {
    pub user: Epoch,
    pub kernel: Epoch,
    pub guest_kernel: Option<Epoch>,
}

impl Epoch {
    /// The mappings so far, for a worker.
    pub fn snapshot(&self) -> Arc<AddressSpace> {
        Arc::clone(&self.0.borrow())
    }

    fn change(&self, change: impl FnOnce(&mut AddressSpace)) {
        change(Arc::make_mut(&mut self.0.borrow_mut()));
    }
}

/// Begins epochs, each with an id of its own, by which the workers cache addresses.
#[derive(Debug, Default)]
pub struct EpochMaker {
    last_id: u32,
}

impl EpochMaker {
    pub fn empty(&mut self) -> Epoch {
        self.begin(AddressSpace::default())
    }

    pub fn copy(&mut self, epoch: &Epoch) -> Epoch {
        self.begin(AddressSpace::clone(&epoch.snapshot()))
    }

    fn begin(&mut self, mut space: AddressSpace) -> Epoch {
        self.last_id = self.last_id % SpaceId::MAX + 1;
        space.id = SpaceId(self.last_id);
        Epoch(Rc::new(RefCell::new(Arc::new(space))))
    }

    /// Adds `mapping` to `current`. True if it replaces other code, so that `current` has become a new epoch.
    pub fn insert(&mut self, current: &mut Epoch, mapping: Mapping) -> bool {
        let replaces_code = current.snapshot().is_changed_by(&mapping);
        if replaces_code {
            *current = self.copy(current);
        }
        current.change(|space| space.insert(mapping));
        replaces_code
    }

    /// Applies the edits of `map`. True if that changes code, so that `current` has become a new epoch.
    pub fn edit(&mut self, current: &mut Epoch, map: &Map, time: Nanos) -> bool {
        let mut space = AddressSpace::clone(&current.snapshot());
        let changes_code = space.edit(map, time);
        if changes_code {
            *current = self.begin(space);
        }
        changes_code
    }

    /// Makes `current` a new epoch without anonymous memory.
    pub fn remove_anonymous(&mut self, current: &mut Epoch) {
        *current = self.copy(current);
        current.change(AddressSpace::remove_anonymous);
    }
}
