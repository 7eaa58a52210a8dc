//! Lets another thread follow a query of an index, and abandon it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::units::Tsc;

#[derive(Debug, Default)]
pub struct Work {
    is_abandoned: AtomicBool,
    reached: AtomicU64,
}

impl Work {
    /// The query then ends early, and its result is worthless.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed)
    }

    /// The start of the piece that was handed on last.
    pub fn reached(&self) -> Option<Tsc> {
        Tsc::new(self.reached.load(Ordering::Relaxed))
    }

    pub(super) fn reach(&self, time: Tsc) {
        self.reached.store(time.get(), Ordering::Relaxed);
    }
}
