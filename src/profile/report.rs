//! A profile as programs read it. These types are the JSON of `report` and `live`.

use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};

use super::{Ledger, Profile};
use crate::stream::{Gap, Source};
use crate::units::{Nanos, ObjectAddress, Pid, Thread, Ticks, Tid};

/// Exact totals by thread and by function, and the gaps in them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this layout. New fields do not change it.
    pub version: u32,
    /// What wrote the trace.
    pub source: Source,
    /// The sums over everything.
    pub totals: Totals,
    /// The threads that ran, the busiest first.
    pub threads: Vec<ThreadTotals>,
    /// Every function that ran or was on a stack, the busiest first.
    pub functions: Vec<FunctionTotals>,
    /// What was not traced or not decoded, the earliest first.
    pub gaps: Vec<Gap>,
}

/// The sums over a whole report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The instructions decoded. A repeated string instruction counts once.
    pub instructions: u64,
    /// The bytes of trace captured.
    pub trace_bytes: u64,
    /// The bytes of trace that were not skipped.
    pub decoded_bytes: u64,
    /// For how long the target was on a traced CPU, summed over CPUs. The gaps are part of this time.
    pub target_ns: Option<Nanos>,
}

impl Totals {
    pub(crate) fn expose(&mut self, span: Nanos) {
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
    /// The name under which it last ran.
    pub comm: String,
    /// Its instructions.
    pub instructions: u64,
}

/// The privilege at which code ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Space {
    /// A program's own code.
    User,
}

/// What one function ran, over all threads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FunctionTotals {
    /// Demangled, or `object+offset` where there is no symbol.
    pub name: String,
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
    /// How often it was entered, by a call or by a tail call.
    pub calls: u64,
    /// Traced time in its own code; `None` if the trace has no usable clock.
    pub self_ns: Option<Nanos>,
    /// Traced time with it anywhere on the stack. Recursion counts once.
    pub total_ns: Option<Nanos>,
}

fn as_text<S: Serializer>(address: &ObjectAddress, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(address)
}

impl Report {
    pub(crate) fn empty(source: Source) -> Report {
        let totals = Totals::default();
        Report { version: 1, source, totals, threads: Vec::new(), functions: Vec::new(), gaps: Vec::new() }
    }

    /// Adds the report of a later interval.
    pub(crate) fn absorb(&mut self, later: &Report) {
        self.totals.instructions += later.totals.instructions;
        self.totals.trace_bytes += later.totals.trace_bytes;
        self.totals.decoded_bytes += later.totals.decoded_bytes;
        later.totals.target_ns.into_iter().for_each(|span| self.totals.expose(span));

        let threads: FxHashMap<_, usize> =
            self.threads.iter().map(|thread| (thread.pid, thread.tid)).zip(0..).collect();
        for thread in &later.threads {
            match threads.get(&(thread.pid, thread.tid)).map(|&index| &mut self.threads[index]) {
                Some(sum) => {
                    *sum = ThreadTotals { instructions: sum.instructions + thread.instructions, ..thread.clone() }
                }
                None => self.threads.push(thread.clone()),
            }
        }

        let mut new: FxHashMap<_, _> = later.functions.iter().map(|function| (function.identity(), function)).collect();
        for sum in &mut self.functions {
            let Some(function) = new.get(&sum.identity()).copied() else { continue };
            new.remove(&function.identity());
            sum.instructions += function.instructions;
            sum.calls += function.calls;
            sum.self_ns = sum.self_ns.zip(function.self_ns).map(|(a, b)| a + b);
            sum.total_ns = sum.total_ns.zip(function.total_ns).map(|(a, b)| a + b);
        }
        self.functions.extend(new.into_values().cloned());

        let mut ledger = Ledger::default();
        self.gaps.iter().chain(&later.gaps).for_each(|gap| ledger.add(gap.clone()));
        self.gaps = ledger.gaps();
        self.sort();
    }

    fn sort(&mut self) {
        self.threads.sort_by_key(|thread| (u64::MAX - thread.instructions, thread.pid, thread.tid));
        self.functions.sort_by(|a, b| {
            (b.instructions, b.total_ns)
                .cmp(&(a.instructions, a.total_ns))
                .then_with(|| a.identity().cmp(&b.identity()))
        });
    }
}

impl FunctionTotals {
    fn identity(&self) -> (ObjectAddress, &str, Option<&str>) {
        (self.address, &self.object, self.build_id.as_deref())
    }
}

impl Profile {
    pub fn report(&mut self) -> Report {
        let mut report = Report { totals: self.totals, gaps: self.ledger.gaps(), ..Report::empty(self.setup.source) };
        for (&thread, (name, instructions)) in &self.threads {
            let thread: Option<Thread> = thread.known();
            let (pid, tid) = (thread.map(|thread| thread.pid), thread.map(|thread| thread.tid));
            report.threads.push(ThreadTotals { pid, tid, comm: name.to_string(), instructions: *instructions });
        }
        let nanos = |ticks: Ticks| self.setup.clock().map(|conversion| conversion.span(ticks));
        for (id, (own, total)) in self.tree.by_function() {
            if own.instructions == 0 && own.calls == 0 && total == Ticks(0) {
                continue;
            }
            let function = self.catalog.function(id);
            report.functions.push(FunctionTotals {
                name: function.name.clone(),
                object: function.object.clone(),
                build_id: function.build_id.map(|id| id.to_string()),
                address: function.address,
                section: function.section.clone(),
                space: Space::User,
                vm: None,
                instructions: own.instructions,
                calls: own.calls,
                self_ns: nanos(own.ticks),
                total_ns: nanos(total),
            });
        }
        report.sort();
        report
    }
}
