//! Defines uprobes and kprobes as tracepoints.
//!
//! The `uprobe` PMU would do without tracefs, but its events cannot be inherited, and it sets one probe for each CPU.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use crate::capture::sys::{logged, mount_privately};

const GROUP: &str = "ptscope_";
pub const UPROBES: &str = "uprobe_events";
pub const KPROBES: &str = "kprobe_events";

/// Dropping it removes the definitions, whose events must be closed by then.
#[derive(Debug)]
pub struct Tracefs {
    root: PathBuf,
    _mount: Option<OwnedFd>,
    /// The list that each is in.
    defined: Vec<&'static str>,
}

impl Tracefs {
    pub fn open() -> io::Result<Tracefs> {
        let usual = Path::new("/sys/kernel/tracing");
        let mount = if usual.join(UPROBES).exists() { None } else { Some(mount_privately(c"tracefs")?) };
        let root = mount.as_ref().map_or(usual.into(), |mount| format!("/proc/self/fd/{}", mount.as_raw_fd()).into());
        let tracefs = Tracefs { root, _mount: mount, defined: Vec::new() };
        // A ptscope that was killed has left its definitions. They do nothing, and one that is in use cannot be removed.
        for list in [UPROBES, KPROBES] {
            let lines = fs::read_to_string(tracefs.root.join(list)).unwrap_or_default();
            for name in lines.lines().filter_map(|line| line.strip_prefix("p:")?.split(' ').next()) {
                let pid = name.strip_prefix(GROUP).and_then(|rest| rest.split('/').next());
                if pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
                    let _ = tracefs.write(list, &format!("-:{name}"));
                }
            }
        }
        Ok(tracefs)
    }

    /// Returns the id of the new tracepoint.
    pub fn define(&mut self, list: &'static str, place: &str) -> io::Result<u64> {
        let name = name(self.defined.len());
        self.write(list, &format!("p:{name} {place}"))?;
        self.defined.push(list);
        fs::read_to_string(self.root.join("events").join(name).join("id"))?.trim().parse().map_err(io::Error::other)
    }

    fn write(&self, list: &str, line: &str) -> io::Result<()> {
        // Truncating the list would remove everybody's probes.
        let file = OpenOptions::new().append(true).open(self.root.join(list));
        logged(format_args!("{list}: {line}"), file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())))
    }
}

fn name(index: usize) -> String {
    format!("{GROUP}{}/site{index}", std::process::id())
}

impl Drop for Tracefs {
    fn drop(&mut self) {
        for (index, list) in self.defined.iter().enumerate() {
            let _ = self.write(list, &format!("-:{}", name(index)));
        }
    }
}
