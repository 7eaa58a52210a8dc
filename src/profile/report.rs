//! A profile as programs read it. These types are the JSON of `report` and `live`.

use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};

use super::ShortNames;
use super::crash::Crash;
use crate::code::{Language, Space, short_names};
use crate::gaps::{GapList, Share, Shares};
use crate::stream::{Gap, Source};
use crate::units::{Nanos, ObjectAddress, Pid, Tid};

/// An inlined function names no more of its hosts.
pub const MAX_HOSTS: usize = 8;
/// The name under which hidden functions count if they have no shown caller.
pub const HIDDEN: &str = "[hidden]";

/// Exact totals by thread and by function, and the gaps in them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this layout. New fields do not change it.
    pub version: u32,
    /// What wrote the trace.
    pub source: Source,
    /// The time between timing packets, which no time is finer than; `None` if they come only now and then.
    pub resolution_ns: Option<Nanos>,
    /// The sums over everything.
    pub totals: Totals,
    /// The threads that ran, the busiest first.
    pub threads: Vec<ThreadTotals>,
    /// Every function that ran or was on a stack, the busiest first.
    pub functions: Vec<FunctionTotals>,
    /// What was not traced or not decoded, the earliest first.
    pub gaps: Vec<Gap>,
    /// Reasons for which what was decoded may not be what ran. `live` gives each once.
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) crash: Option<Box<Crash>>,
}

/// The sums over a whole report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The instructions decoded. A repeated string instruction counts once.
    pub instructions: u64,
    /// How many instructions have callers that were seen before and after a gap, and are taken to have stayed.
    /// With a region, that includes those which such callers put outside it.
    pub joined_instructions: u64,
    /// With `--under`: how many more instructions may belong, since some of their callers are not known.
    pub undecided_instructions: u64,
    /// The bytes of trace captured.
    pub trace_bytes: u64,
    /// The bytes of trace that were not skipped.
    pub decoded_bytes: u64,
    /// For how long the target was on a traced CPU, summed over CPUs. The gaps are part of this time.
    pub target_ns: Option<Nanos>,
    /// The share of that time which was decoded. `None` if it or the length of a gap is not known.
    pub covered: Option<Share>,
    /// The core cycles that the instructions took, if the trace has CYC packets.
    pub cycles: Option<u64>,
    /// The time of all threads, on and off the CPUs, without the gaps. `None` without a clock, and in `live`.
    pub elapsed_ns: Option<Nanos>,
    /// The part of that in which the instructions ran.
    pub traced_ns: Option<Nanos>,
    /// The part in which threads were off the CPUs, if the records say. The rest went to code that is not traced.
    pub off_cpu_ns: Option<Nanos>,
}

impl Totals {
    pub(crate) fn add_target_time(&mut self, span: Nanos) {
        self.target_ns = Some(self.target_ns.unwrap_or_default() + span);
    }
}

/// What one thread ran.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ThreadTotals {
    /// Its process, if the records say.
    pub pid: Option<Pid>,
    /// Its id, if the records say.
    pub tid: Option<Tid>,
    /// The hypervisor, for a guest's thread. The two ids are then the guest's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<Pid>,
    /// The name under which it last ran.
    pub comm: String,
    /// Its instructions.
    pub instructions: u64,
}

/// What one function ran, over all threads.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FunctionTotals {
    /// Demangled, or `object+offset` where there is no symbol.
    pub name: String,
    /// A C++ or Rust name without what is not needed to tell it from the others in the report. Any other is `name`.
    pub short_name: String,
    #[serde(skip)]
    pub(crate) language: Language,
    /// The other names that lead to the same code: symbols at its address, and IFUNCs that it implements.
    pub aliases: Vec<String>,
    /// If it ran and has no calls: a function that ran, and has a jump into its middle.
    pub entered_from: Option<String>,
    /// The path of the file that holds it.
    pub object: String,
    /// That file's build-id in hexadecimal, if it has one.
    pub build_id: Option<String>,
    /// Its start, as the object's symbols give addresses.
    #[serde(serialize_with = "as_text")]
    pub address: ObjectAddress,
    /// The section that holds it.
    pub section: Option<String>,
    /// The privilege at which it ran.
    pub space: Space,
    /// The hypervisor, for a guest's code.
    pub vm: Option<Pid>,
    /// Its own instructions.
    pub instructions: u64,
    /// How often it was entered, by a call or by a tail call. `None` for inlined code, which has no calls to count.
    pub calls: Option<u64>,
    /// Traced time in its own code; `None` if the trace has no usable clock.
    pub self_ns: Option<Nanos>,
    /// Traced time with it anywhere on the stack. Recursion counts once.
    pub total_ns: Option<Nanos>,
    /// Whether it may also have been among unknown callers, for longer than `total_ns` says.
    pub total_is_lower_bound: bool,
    /// `total_ns`, and the time for which its thread was off the CPUs or in untraced code meanwhile. `None` for a
    /// guest's function, for inlined code and in `live`.
    pub elapsed_ns: Option<Nanos>,
    /// Whether its calls may have gone on for longer: in a gap, in a suspended coroutine or among unknown callers.
    pub elapsed_is_lower_bound: bool,
    /// Core cycles in its own code, if the trace has CYC packets.
    pub cycles: Option<u64>,
    /// Its instructions for each of those cycles.
    pub ipc: Option<f64>,
    /// For a guest's function, how often the guest exited in it.
    pub vm_exits: Option<u64>,
    /// The time from each of those exits to the next entry.
    pub vm_exit_ns: Option<Nanos>,
    /// Only where inlined functions have rows of their own.
    #[serde(flatten)]
    pub(crate) inlining: Option<Inlining>,
}

/// What inlining has done to a function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Inlining {
    /// Whether the row stands for inlined copies.
    pub inlined: bool,
    /// The real functions that hold those, the busiest first.
    #[serde(rename = "inlined_into")]
    pub hosts: Vec<String>,
    /// Its own instructions, and those of all that was inlined into it.
    #[serde(rename = "with_inlined")]
    pub instructions: u64,
}

fn add<T: std::ops::Add<Output = T>>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

pub fn as_text<S: Serializer>(address: &ObjectAddress, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(address)
}

impl Report {
    pub(crate) fn empty(source: Source) -> Report {
        Report {
            version: 1,
            source,
            resolution_ns: None,
            totals: Totals::default(),
            threads: Vec::new(),
            functions: Vec::new(),
            gaps: Vec::new(),
            warnings: Vec::new(),
            crash: None,
        }
    }

    /// Adds the report of a later interval.
    pub(crate) fn absorb(&mut self, later: &Report) {
        self.totals.instructions += later.totals.instructions;
        self.totals.joined_instructions += later.totals.joined_instructions;
        self.totals.undecided_instructions += later.totals.undecided_instructions;
        self.totals.trace_bytes += later.totals.trace_bytes;
        self.totals.decoded_bytes += later.totals.decoded_bytes;
        self.totals.cycles = add(self.totals.cycles, later.totals.cycles);
        self.resolution_ns = later.resolution_ns;
        self.crash = later.crash.clone().or(self.crash.take());
        self.warnings.extend_from_slice(&later.warnings);
        self.totals.target_ns = add(self.totals.target_ns, later.totals.target_ns);

        let threads: FxHashMap<_, usize> =
            self.threads.iter().map(|thread| (thread.vm, thread.pid, thread.tid)).zip(0..).collect();
        for thread in &later.threads {
            match threads.get(&(thread.vm, thread.pid, thread.tid)).map(|&index| &mut self.threads[index]) {
                Some(sum) => {
                    *sum = ThreadTotals { instructions: sum.instructions + thread.instructions, ..thread.clone() }
                }
                None => self.threads.push(thread.clone()),
            }
        }

        self.functions.extend_from_slice(&later.functions);
        self.merge_functions();

        let mut gap_list = GapList::default();
        for gap in self.gaps.iter().chain(&later.gaps) {
            gap_list.add(gap.clone());
        }
        self.set_gaps(gap_list.gaps());
        self.sort();
        self.shorten_names();
        self.fold_threads();
    }

    pub(super) fn shorten_names(&mut self) {
        let names = short_names(self.functions.iter().map(|function| (&*function.name, function.language)));
        for (function, short_name) in self.functions.iter_mut().zip(names) {
            function.short_name = short_name;
        }
    }

    /// Makes every view show whole names.
    pub(crate) fn use_full_names(&mut self) {
        for function in &mut self.functions {
            function.short_name.clone_from(&function.name);
            function.language = Language::Other;
        }
    }

    pub(crate) fn short_names(&self) -> ShortNames<'_> {
        self.functions.iter().map(|function| (&*function.name, &*function.short_name)).collect()
    }

    /// The target's time must be complete.
    pub(crate) fn set_gaps(&mut self, gaps: Vec<Gap>) {
        self.totals.covered = Shares::covered(&gaps, self.totals.target_ns);
        self.gaps = gaps;
    }

    /// Keeps a long run among brief processes from growing without end.
    fn fold_threads(&mut self) {
        const MAX_THREADS: usize = 10_000;
        if self.threads.len() > MAX_THREADS {
            let mut kept = 0..MAX_THREADS - 1;
            let others = self.threads.extract_if(.., |thread| thread.tid.is_none() || kept.next().is_none());
            let instructions = others.map(|thread| thread.instructions).sum();
            self.threads.push(ThreadTotals { pid: None, tid: None, vm: None, comm: "[others]".into(), instructions });
        }
    }

    /// Code that is loaded or copied twice is still one function.
    pub(super) fn merge_functions(&mut self) {
        let mut first = FxHashMap::default();
        let places: Vec<usize> = self
            .functions
            .iter()
            .zip(0..)
            .map(|(function, index)| *first.entry(function.identity()).or_insert(index))
            .collect();
        drop(first);
        for (index, &place) in places.iter().enumerate().filter(|&(index, &place)| index != place) {
            let (earlier, later) = self.functions.split_at_mut(index);
            earlier[place].absorb(&later[0]);
        }
        let mut is_first = places.into_iter().enumerate().map(|(index, place)| index == place);
        self.functions.retain(|_| is_first.next() == Some(true));
    }

    /// A sum for each object, the busiest first.
    /// Total time is left out, since calls within an object would count twice.
    pub(crate) fn objects(&self) -> Vec<FunctionTotals> {
        let mut objects = FxHashMap::<_, FunctionTotals>::default();
        for function in &self.functions {
            let first = || FunctionTotals {
                name: function.object.clone(),
                short_name: function.object.clone(),
                aliases: Vec::new(),
                entered_from: None,
                address: ObjectAddress(0),
                section: None,
                inlining: None,
                ..function.clone()
            };
            objects
                .entry((&function.object, function.space, function.vm))
                .and_modify(|sum| sum.absorb(function))
                .or_insert_with(first);
        }
        let without_total = |sum| FunctionTotals {
            total_ns: None,
            total_is_lower_bound: false,
            elapsed_ns: None,
            elapsed_is_lower_bound: false,
            ..sum
        };
        let mut objects: Vec<FunctionTotals> = objects.into_values().map(without_total).collect();
        objects.sort_by(|a, b| (b.instructions, &a.name).cmp(&(a.instructions, &b.name)));
        objects
    }

    pub(super) fn sort(&mut self) {
        self.threads.sort_by_key(|thread| (u64::MAX - thread.instructions, thread.vm, thread.pid, thread.tid));
        self.functions.sort_by(|a, b| {
            (b.instructions, b.total_ns)
                .cmp(&(a.instructions, a.total_ns))
                .then_with(|| a.identity().cmp(&b.identity()))
        });
    }
}

impl FunctionTotals {
    /// For hidden functions that have no shown caller. All of these rows merge into one.
    pub(super) fn of_hidden(instructions: u64, self_ns: Option<Nanos>) -> FunctionTotals {
        FunctionTotals {
            name: HIDDEN.into(),
            short_name: String::new(),
            language: Language::Other,
            aliases: Vec::new(),
            entered_from: None,
            object: HIDDEN.into(),
            build_id: None,
            address: ObjectAddress(0),
            section: None,
            space: Space::User,
            vm: None,
            instructions,
            calls: None,
            self_ns,
            total_ns: None,
            total_is_lower_bound: false,
            elapsed_ns: None,
            elapsed_is_lower_bound: false,
            cycles: None,
            ipc: None,
            vm_exits: None,
            vm_exit_ns: None,
            inlining: None,
        }
    }

    fn identity(&self) -> impl Ord + std::hash::Hash {
        (self.address, &self.object, &self.section, &self.name, &self.build_id, self.space, self.vm, self.is_inlined())
    }

    pub(crate) fn is_inlined(&self) -> bool {
        self.inlining.as_ref().is_some_and(|inlining| inlining.inlined)
    }

    /// Adds the numbers of `other`.
    pub(crate) fn absorb(&mut self, other: &FunctionTotals) {
        self.instructions += other.instructions;
        self.calls = add(self.calls, other.calls);
        if let Some((own, other)) = self.inlining.as_mut().zip(other.inlining.as_ref()) {
            own.instructions += other.instructions;
            for host in &other.hosts {
                if own.hosts.len() < MAX_HOSTS && !own.hosts.contains(host) {
                    own.hosts.push(host.clone());
                }
            }
        }
        self.entered_from =
            self.entered_from.take().or(other.entered_from.clone()).filter(|_| self.calls.unwrap_or(0) == 0);
        self.self_ns = add(self.self_ns, other.self_ns);
        self.total_ns = add(self.total_ns, other.total_ns);
        self.total_is_lower_bound |= other.total_is_lower_bound;
        self.elapsed_ns = add(self.elapsed_ns, other.elapsed_ns);
        self.elapsed_is_lower_bound |= other.elapsed_is_lower_bound;
        self.vm_exits = add(self.vm_exits, other.vm_exits);
        self.vm_exit_ns = add(self.vm_exit_ns, other.vm_exit_ns);
        self.set_cycles(add(self.cycles, other.cycles));
    }

    pub(crate) fn set_cycles(&mut self, cycles: Option<u64>) {
        self.cycles = cycles;
        self.ipc = cycles.filter(|&cycles| cycles != 0).map(|cycles| self.instructions as f64 / cycles as f64);
    }
}
