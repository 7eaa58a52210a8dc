//! What unit tests and the suite under `tests/` share.

use std::io::Write;

/// Says that the calling test cannot run here. In CI that fails it.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} may not be skipped in CI: {reason}");
    // Unlike `eprintln!`, this is not captured and hidden when the test passes.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}
