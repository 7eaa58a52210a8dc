//! Splits ptscope into a broker, which keeps the privilege, and a worker, which does everything else.

mod broker;
mod link;
mod request;
mod rights;
pub mod sys;
mod user;
