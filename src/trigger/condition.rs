//! The argument of `--when`.

use crate::code::Pattern;
use crate::units::Nanos;

/// The calls to catch.
#[derive(Clone, Debug)]
pub struct Condition {
    pub function: Pattern,
    pub longer_than: Option<Nanos>,
}

impl Condition {
    pub fn limit(&self) -> Nanos {
        self.longer_than.unwrap_or_default()
    }
}
