//! A progress bar for long work, on a terminal.

use std::io::{self, IsTerminal};
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{RecvTimeoutError, Sender, bounded};
use indicatif::{ProgressBar, ProgressStyle};

use crate::session::Recording;

/// Work that takes less than this shows no bar.
const PERIOD: Duration = Duration::from_millis(250);

/// Follows the reading of a recording, and is wiped when dropped.
pub struct Bar(Option<(Sender<()>, JoinHandle<()>)>);

impl Bar {
    pub fn show(recording: &Recording) -> Bar {
        let Some(progress) = recording.progress().filter(|_| io::stderr().is_terminal()) else {
            return Bar(None);
        };
        let (alive, ended) = bounded(0);
        let thread = std::thread::spawn(move || {
            let template = if progress.total.is_some() {
                "decoding {wide_bar} {percent}%, {eta} left"
            } else {
                "decoding {decimal_bytes}"
            };
            let bar = ProgressBar::new(progress.total.unwrap_or(u64::MAX));
            bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
            while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                bar.set_position(progress.done.load(Ordering::Relaxed));
            }
            bar.finish_and_clear();
        });
        Bar(Some((alive, thread)))
    }

    /// For work that writes to the standard output as it goes, which must not be the same screen.
    pub fn beside_output(recording: &Recording) -> Bar {
        let is_file =
            nix::sys::stat::fstat(io::stdout()).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFREG);
        if is_file { Bar::show(recording) } else { Bar(None) }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.0.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}
