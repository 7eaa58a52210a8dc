//! gdb's `monitor` commands.

use anyhow::{Context, Result, bail};

use super::replay::Direction;
use super::stub::Stub;
use crate::units::parse_seconds;
use crate::view::format::{call_duration, seconds};

const HELP: &str = "\
monitor time              says when this instruction ran, as `ptscope script` and --time have it
monitor time SECONDS      goes to the first instruction from that time on
monitor start, end        go to the first instruction, and to the last
monitor slowest FUNCTION  goes to the entry of its slowest call";
const BY_HAND: &str =
    "to see this, run `maintenance flush register-cache` and select that thread; `ptscope debug` does both";

impl Stub<'_> {
    fn present(&self) -> String {
        let time = self.replay.process.recording.setup.nanos(self.now.time);
        let thread = &self.replay.process.threads[self.now.thread];
        format!("at {}, in thread {} ({})", time.map_or("an unknown time".into(), seconds), thread.tid, thread.name)
    }

    pub fn monitor(&mut self, command: &str) -> Result<String> {
        let (name, argument) = command.trim().split_once(' ').unwrap_or((command.trim(), ""));
        let (threads, mut words) = (self.replay.all_threads(), String::new());
        let position = match (name, argument.trim()) {
            ("" | "help", _) => return Ok(HELP.into()),
            ("time", "") => return Ok(self.present()),
            ("time", text) => {
                self.replay.at_time(parse_seconds(text).context("give the time in seconds, such as 812.000431")?)?
            }
            ("start", "") => self.replay.first_in_threads(&threads, Direction::Forward)?,
            ("end", "") => Some(self.end),
            ("slowest", function) if !function.is_empty() => {
                let (position, call, is_timed) = self.replay.slowest(function.into())?;
                let took = call_duration(call.duration_ns, self.replay.process.report.resolution_ns);
                let bound = if is_timed { "" } else { "at least " };
                words = format!("the slowest call of {} runs for {bound}{took}; it begins ", call.function);
                Some(position)
            }
            _ => bail!("there is no such command; these are the ones:\n{HELP}"),
        };
        self.move_to(position.context("nothing ran that late; `monitor end` goes to the last instruction")?);
        match &self.hook {
            Some(hook) => {
                hook.follow(self.replay.process.threads[self.now.thread].tid).map(|()| words + &self.present())
            }
            None => Ok(format!("{words}{}\n{BY_HAND}", self.present())),
        }
    }
}
