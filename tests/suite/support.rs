//! A scratch folder in which to build programs, run ptscope and ask the oracles.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

use crate::testing::skip;

pub const PTSCOPE: &str = env!("CARGO_BIN_EXE_ptscope");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Runs the rest of a command line without privilege, if we have any.
pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn succeeded(self) -> Output {
        self.exited(0)
    }

    #[track_caller]
    pub fn exited(self, status: i32) -> Output {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn said(self, text: &str) -> Output {
        assert!(self.stderr.contains(text), "{text:?} is not in:\n{}", self.stderr);
        self
    }

    pub fn json_lines(&self) -> Vec<Report> {
        Report::lines(&self.stdout)
    }
}

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Scratch {
        let folder = tempfile::Builder::new().prefix("ptscope-test-").tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        Scratch(folder)
    }

    /// `None`, after saying so, if one of `programs` is not installed.
    pub fn with(programs: &[&str]) -> Option<Scratch> {
        let scratch = Scratch::new();
        let missing = programs.iter().find(|program| scratch.sh(&format!("command -v {program}")).status != 0);
        missing.inspect(|program| skip(&format!("{program} is not installed"))).is_none().then_some(scratch)
    }

    /// `None`, after saying so, if the lab has not been set up.
    pub fn with_lab() -> Option<Scratch> {
        static TRIAL: LazyLock<Output> = LazyLock::new(|| Scratch::new().lab("", "true"));
        if TRIAL.status != 0 {
            skip(&format!("the lab does not run here; see `scripts/lab setup`: {}", TRIAL.stderr.trim()));
            return None;
        }
        Scratch::with(&["perf", "g++"])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned()
    }

    fn run(&self, command: &mut Command) -> Output {
        let bin = Path::new(PTSCOPE).parent().unwrap().display();
        command.env("PATH", format!("{bin}:/usr/sbin:/usr/bin:/sbin:/bin:{}", std::env::var("PATH").unwrap()));
        command.env("LC_ALL", "C").env_remove("SUDO_UID").env_remove("LD_LIBRARY_PATH");
        let output = command.current_dir(&self.0).stdin(Stdio::null()).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Runs a shell script here, with ptscope on its path.
    pub fn sh(&self, script: &str) -> Output {
        self.run(Command::new("sh").args(["-ec", script]))
    }

    /// [`Scratch::lab_with_aslr`] without ASLR, unless `PTSCOPE_ASLR` is set.
    /// QEMU translates code anew at each new address, which doubles the time of a brief command.
    pub fn lab(&self, options: &str, script: &str) -> Output {
        // Without MTC, only their addresses tell two programs apart.
        match std::env::var_os("PTSCOPE_ASLR").is_some() || options.contains("broadwell") {
            true => self.lab_with_aslr(options, script),
            false => self.lab_with_aslr(options, &format!("echo 0 >/proc/sys/kernel/randomize_va_space\n{script}")),
        }
    }

    /// Runs a shell script in the lab, which leaves its truth in `truth.json`.
    /// `PTSCOPE_MITIGATIONS` boots it with mitigations, and has further arguments for its kernel.
    pub fn lab_with_aslr(&self, options: &str, script: &str) -> Output {
        let mut command = Command::new(format!("{ROOT}/tests/ptlab/ptlab"));
        command.args(["run", "--timeout=300", "--truth=truth.json"]).args(options.split_whitespace());
        if let Ok(arguments) = std::env::var("PTSCOPE_MITIGATIONS") {
            command.args(["--mitigations", "--append", &arguments]);
        }
        self.run(command.args(["--", "sh", "-ec", script]))
    }

    /// One of the lab's counts for its last run.
    pub fn truth(&self, count: &str) -> u64 {
        serde_json::from_str::<Value>(&self.read("truth.json")).unwrap()["total"][count].as_u64().unwrap()
    }

    /// Builds `source` from tests/programs as `name`.
    pub fn build(&self, name: &str, source: &str, flags: &str) -> &Scratch {
        let compiler = match source.rsplit('.').next() {
            Some("cc") => "g++ -O2",
            Some("rs") => "rustc -O --edition=2024",
            Some("S") => "gcc -nostdlib -static",
            Some("go") => {
                let cache = format!("GOCACHE='{}/go'", env!("CARGO_TARGET_TMPDIR"));
                self.sh(&format!("{cache} go build -o {name} {flags} '{ROOT}/tests/programs/{source}'")).succeeded();
                return self;
            }
            _ => "gcc -O2 -pthread",
        };
        self.sh(&format!("{compiler} '{ROOT}/tests/programs/{source}' -o {name} {flags}")).succeeded();
        self
    }

    pub fn report(&self, arguments: &str) -> Report {
        self.sh(&format!("ptscope report --json {arguments}")).succeeded().json_lines().remove(0)
    }

    /// The instructions of each stack.
    pub fn stacks(&self, arguments: &str) -> BTreeMap<String, u64> {
        self.sh(&format!("ptscope export --format folded -o folded.txt {arguments}")).succeeded();
        let line = |line: &str| line.rsplit_once(' ').map(|(stack, count)| (stack.to_owned(), count.parse().unwrap()));
        self.read("folded.txt").lines().map(|text| line(text).unwrap()).collect()
    }

    /// How many instructions perf finds in a recording of ours, in which it must find no error.
    pub fn perf_count(&self, recording: &str) -> u64 {
        let script = format!("perf --buildid-dir {recording}/buildid script -f -i {recording}");
        assert_eq!(self.sh(&format!("{script} --itrace=e")).succeeded().stdout, "");
        self.sh(&format!("{script} --itrace=i1i -Fip | wc -l")).succeeded().stdout.trim().parse().unwrap()
    }
}

/// A recording from the lab cannot be made again, so a test that fails leaves its folder behind.
impl Drop for Scratch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            eprintln!("the test's files are kept in {}", self.0.path().display());
        }
    }
}

/// The JSON of `report`, or of one interval of `live`.
#[derive(Debug, PartialEq)]
pub struct Report(pub Value);

impl Report {
    pub fn lines(text: &str) -> Vec<Report> {
        text.lines().map(|line| Report(serde_json::from_str(line).unwrap())).collect()
    }

    pub fn list(&self, name: &str) -> &[Value] {
        self.0[name].as_array().unwrap()
    }

    /// The total, after checking that the functions and the threads each add up to it.
    pub fn instructions(&self) -> u64 {
        let total = self.0["totals"]["instructions"].as_u64().unwrap();
        for list in ["functions", "threads"] {
            assert_eq!(self.list(list).iter().map(|item| item["instructions"].as_u64().unwrap()).sum::<u64>(), total);
        }
        total
    }

    /// The gaps, but for those that any switch can leave in a trace without MTC packets.
    pub fn lost(&self) -> Vec<&Value> {
        let lacks_mtc = self.0["resolution_ns"].is_null();
        self.list("gaps").iter().filter(|gap| !(lacks_mtc && gap["cause"] == "unknown-thread")).collect()
    }

    /// The total of a report that must have lost nothing.
    #[track_caller]
    pub fn exact_instructions(&self) -> u64 {
        assert_eq!(self.lost(), [] as [&Value; 0]);
        self.instructions()
    }

    /// A number from the function called `name`; zero if it is not there.
    pub fn of(&self, name: &str, field: &str) -> u64 {
        let named = self.list("functions").iter().filter(|function| function["name"] == name);
        named.map(|function| function[field].as_u64().unwrap()).sum()
    }

    /// The one entry of `--latency`, after checking that it has each of its function's calls once.
    #[track_caller]
    pub fn latency(&self) -> &Value {
        let [latency] = self.list("latency") else { panic!("{:?}", self.list("latency")) };
        let number = |value: &Value| value.as_u64().unwrap();
        let untimed: u64 = latency["untimed"].as_object().unwrap().values().map(number).sum();
        let name = latency["function"].as_str().unwrap().trim_end_matches(" [kernel]");
        assert_eq!(number(&latency["incomplete"]), untimed);
        assert_eq!(number(&latency["count"]) + untimed, self.of(name, "calls"));
        latency
    }

    pub fn hottest(&self) -> &str {
        self.list("functions").first().map_or("", |function| function["name"].as_str().unwrap())
    }

    pub fn gaps(&self, cause: &str) -> Vec<&Value> {
        self.list("gaps").iter().filter(|gap| gap["cause"] == cause).collect()
    }

    /// The gaps of a report that lacks one piece of code and nothing else: one for each CPU that ran it.
    #[track_caller]
    pub fn only_missing_code(&self, words: &[&str]) -> &[Value] {
        let gaps = self.list("gaps");
        for gap in gaps {
            let detail = gap["detail"].as_str().unwrap();
            assert!(gap["cause"] == "missing-code" && words.iter().all(|word| detail.contains(word)), "{gap}");
            assert_eq!(gaps.iter().filter(|other| other["cpu"] == gap["cpu"]).count(), 1, "{gaps:?}");
        }
        assert!(!gaps.is_empty());
        gaps
    }
}

/// The stacks that end in a probe of tests/programs, from after `outermost` on, with how often the probe ran.
pub fn probes(stacks: &BTreeMap<String, u64>, outermost: &str) -> Vec<String> {
    let is_probe = |stack: &str| stack.rsplit([';', ':']).next().unwrap().starts_with("at_");
    let shorten = |stack: &str| stack.split_once(&format!(";{outermost};")).map_or(stack, |(_, rest)| rest).to_owned();
    let mut probes: Vec<String> = stacks
        .iter()
        .filter(|(stack, _)| is_probe(stack))
        .map(|(stack, count)| format!("{} {count}", shorten(stack)))
        .collect();
    probes.sort();
    probes
}

/// How to build tests/programs/hazards.cc so that its stacks are those of `HAZARD_STACKS`.
pub const HAZARD_FLAGS: &str = "-fno-reorder-blocks-and-partition -fno-plt -fcf-protection=none -static-libstdc++";

/// From the source of tests/programs/hazards.cc. Each probe is one instruction.
pub const HAZARD_STACKS: [&str; 20] = [
    "ambiguous_jump;[uncertain];jump_recursive;at_ambiguous 1",
    "ambiguous_jump;at_resolved 1",
    "at_end 1",
    "coroutines;at_scheduler 8",
    "exceptions;at_caught 1",
    "exceptions;unwound;at_cleanup 1",
    "forks;at_child 1",
    "hazards;left_fiber;at_left 3",
    "hazards;right_fiber;at_right 3",
    "jumps;at_after_longjmp 20",
    "recursion;at_after_deep 1",
    "recursion;recurse;recurse;recurse;at_bottom 1",
    "signals;at_after_escape 1",
    "signals;at_after_signal 1",
    "signals;at_after_timer 1",
    "signals;kill;[signal];on_signal;at_handler 1",
    "signals;wait_for_timer;[signal];on_timer;at_timer 1",
    "tails;at_after_ping_pong 1",
    "tails;at_after_tail 1",
    "tails;tail_first;tail_second;at_tail_end 1",
];
