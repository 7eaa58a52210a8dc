//! What was not traced or not decoded: the audit that finds it, its words, and the lists that reports give.

mod coverage;
mod gap_list;
mod idle;
mod shares;
mod warnings;

pub use coverage::{Coverage, Depth, FollowedThreads, Off, VmxSpan};
pub use gap_list::{GapList, describe};
pub use idle::IdleTime;
pub use shares::{Share, Shares};
pub use warnings::{Warnings, warning_of_function};
