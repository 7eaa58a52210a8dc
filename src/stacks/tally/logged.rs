//! What thinning keeps of the calls that have been logged so far.

/// An open call whose moments may yet be taken back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Logged {
    pub first_moment: usize,
    /// [`Thinning::logged_calls`] before it.
    pub calls_before: u64,
}

#[derive(Debug, Default)]
pub(super) struct Thinning {
    pub open: Vec<Logged>,
    /// How many calls of shown functions have moments.
    pub logged_calls: u64,
    /// The open run's first entry in [`Runs::short_calls`](super::Runs::short_calls).
    pub first_count: usize,
    /// It is a field only to keep its allocation.
    pub unmatched: Vec<usize>,
}
