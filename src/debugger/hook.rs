//! Makes gdb follow a `monitor` command to its new position, of which the protocol cannot tell it.
//!
//! After each such command, gdb runs a script that the server has just written.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::units::Tid;

#[derive(Clone)]
pub struct Hook {
    /// Where its scripts are.
    pub directory: PathBuf,
}

impl Hook {
    fn script(&self) -> PathBuf {
        self.directory.join("after-monitor.gdb")
    }

    /// In gdb's language.
    pub fn definition(&self) -> String {
        format!("define hookpost-monitor\nsource {}\nend\n", self.script().display())
    }

    pub(super) fn stay(&self) -> Result<()> {
        Ok(fs::write(self.script(), "")?)
    }

    /// Only gdb knows its own number for the thread.
    pub(super) fn follow(&self, tid: Tid) -> Result<()> {
        let select = self.directory.join("thread.gdb").display().to_string();
        let to_command = r"sed -n 's/^Thread \([0-9]*\) has target id.*/thread \1/p'";
        let find = format!("pipe thread find [.]{tid}$ | {to_command} >{}", shlex::try_quote(&select)?);
        Ok(fs::write(self.script(), format!("maintenance flush register-cache\n{find}\nsource {select}\n"))?)
    }
}
