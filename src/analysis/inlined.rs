//! Gives inlined functions rows of their own in a report.
//!
//! Their instructions are exact. The trace has too few timestamps to time them, so they get a share of the time of the
//! real function that holds them, by their instructions.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::code::{Catalog, CodeSite, FunctionId, Place};
use crate::profile::{FunctionTotals, Inlining, MAX_HOSTS, Profile, Report};
use crate::units::{Address, Nanos};
use crate::x86;

/// The rows of the inlined functions so far.
#[derive(Default)]
struct Inlined {
    /// What has run of each real function, and how often.
    sites: FxHashMap<FunctionId, Vec<(CodeSite, u64)>>,
    /// Each row with its instructions in each host.
    rows: FxHashMap<FunctionId, (FunctionTotals, Vec<(u64, String)>)>,
}

/// The instructions of an inlined function in one host.
#[derive(Clone, Copy, Default)]
struct InHost {
    own: u64,
    with_inlined: u64,
}

impl Inlined {
    /// Moves what was inlined into the function `id` out of its row, which is `host`.
    fn take_from(&mut self, host: &mut FunctionTotals, id: FunctionId, catalog: &mut Catalog) {
        host.inlining = Some(Inlining { inlined: false, hosts: Vec::new(), instructions: host.instructions });
        let parts = self.parts_of(id, catalog);
        // Guests that run the same code have a row each, but share their counts.
        if parts.values().map(|part| part.own).sum::<u64>() > host.instructions {
            return;
        }
        let whole = host.clone();
        for (function, InHost { own, with_inlined }) in parts {
            let share = |all: u64| (u128::from(all) * u128::from(own) / u128::from(whole.instructions)) as u64;
            let function_name = &catalog.function(function).name;
            let mut part = FunctionTotals {
                name: function_name.text.to_string(),
                language: function_name.language,
                aliases: Vec::new(),
                entered_from: None,
                address: Default::default(),
                section: None,
                instructions: own,
                calls: None,
                self_ns: whole.self_ns.map(|all| Nanos(share(all.0))),
                total_ns: None,
                total_is_lower_bound: false,
                elapsed_ns: None,
                elapsed_is_lower_bound: false,
                vm_exits: None,
                vm_exit_ns: None,
                inlining: Some(Inlining { inlined: true, hosts: Vec::new(), instructions: with_inlined }),
                ..whole.clone()
            };
            part.set_cycles(whole.cycles.map(share));
            host.instructions -= own;
            host.self_ns = host.self_ns.zip(part.self_ns).map(|(all, part)| all - part);
            host.set_cycles(host.cycles.zip(part.cycles).map(|(all, part)| all - part));
            let row = self.rows.entry(function).and_modify(|(sum, _)| sum.absorb(&part));
            row.or_insert((part, Vec::new())).1.push((with_inlined, whole.name.clone()));
        }
    }

    fn parts_of(&mut self, host: FunctionId, catalog: &mut Catalog) -> FxHashMap<FunctionId, InHost> {
        let mut parts = FxHashMap::<FunctionId, InHost>::default();
        for (site, times) in self.sites.remove(&host).filter(|_| catalog.has_lines(host)).unwrap_or_default() {
            for (levels, instructions) in catalog.levels_in(host, site).iter() {
                let count = u64::from(*instructions) * times;
                for (depth, level) in levels.iter().enumerate().skip(1) {
                    let part = parts.entry(level.function).or_default();
                    let is_outermost = levels[..depth].iter().all(|outer| outer.function != level.function);
                    part.with_inlined += if is_outermost { count } else { 0 };
                    part.own += if depth + 1 == levels.len() { count } else { 0 };
                }
            }
        }
        parts
    }

    fn into_rows(self) -> impl Iterator<Item = FunctionTotals> {
        self.rows.into_values().map(|(mut row, mut hosts)| {
            hosts.sort_by(|a, b| (b.0, &a.1).cmp(&(a.0, &b.1)));
            let hosts = hosts.into_iter().take(MAX_HOSTS).map(|(_, name)| name).collect();
            row.inlining = row.inlining.map(|inlining| Inlining { hosts, ..inlining });
            row
        })
    }
}

/// The report, with a row for each inlined function. It needs the detail of instructions, or that of lines.
pub fn inlined_report(profile: &mut Profile) -> Report {
    let tree = &profile.tree;
    let in_tree = tree.nodes().filter_map(|node| {
        let site = tree.edge(node).as_site()?;
        let times = tree.own(node).instructions.checked_div(site.instructions.into())?;
        Some((tree.function(tree.parent(node))?, site, times))
    });
    let counted = profile.executions.iter().filter(|_| !profile.has_lines).map(|(stretch, times)| {
        (
            stretch.place.function,
            CodeSite { offset: stretch.place.offset, instructions: stretch.instructions },
            times.ran,
        )
    });
    let mut sites = FxHashMap::<FunctionId, Vec<_>>::default();
    for (function, site, times) in
        in_tree.chain(counted).filter(|&(_, site, times)| times != 0 && site.instructions != 0)
    {
        sites.entry(function).or_default().push((site, times));
    }
    let inlined = RefCell::new(Inlined { sites, ..Inlined::default() });
    let edit = |row: &mut _, id, catalog: &mut _| inlined.borrow_mut().take_from(row, id, catalog);
    profile.report_with(edit, || inlined.take().into_rows().collect())
}

/// The real functions of `report` that have a tenth of its instructions or more.
fn busy<'a>(profile: &mut Profile, report: &'a Report) -> Vec<(FunctionId, &'a FunctionTotals)> {
    let ids: Vec<FunctionId> = profile.by_function().into_iter().map(|counts| counts.key.0).collect();
    let busy = report.functions.iter().take_while(|row| row.instructions > report.totals.instructions / 10);
    let with_id = |row: &'a FunctionTotals| {
        let is_row = |id: &&FunctionId| {
            let function = profile.catalog.function(**id);
            function.address == row.address && function.object == row.object && *function.name.text == row.name
        };
        Some((*ids.iter().find(is_row)?, row))
    };
    busy.filter(|row| !row.is_inlined()).filter_map(with_id).collect()
}

/// The first of the busiest functions of `report` whose code is mostly that of inlined ones.
pub fn mostly_inlined<'a>(profile: &mut Profile, report: &'a Report) -> Option<&'a FunctionTotals> {
    busy(profile, report).into_iter().find(|&(id, _)| is_mostly_inlined(id, &mut profile.catalog)).map(|(_, row)| row)
}

/// The object of the busiest function, if that has no DWARF.
pub fn busy_object_without_lines(profile: &mut Profile, report: &Report) -> Option<String> {
    let &(id, row) = busy(profile, report).first().filter(|&&(_, row)| std::ptr::eq(row, &report.functions[0]))?;
    (!profile.catalog.has_lines(id) && !row.space.is_kernel()).then(|| row.object.clone())
}

/// By its text, since a plain report does not know which of that has run.
fn is_mostly_inlined(function: FunctionId, catalog: &mut Catalog) -> bool {
    const SAMPLES: usize = 200;
    if !catalog.has_lines(function) {
        return false;
    }
    let (bytes, mode) = catalog.text(function);
    let offsets: Vec<u32> = x86::instructions(Address(0), bytes, mode).map(|(at, _)| at.0 as u32).collect();
    let samples = offsets.iter().step_by(offsets.len().div_ceil(SAMPLES).max(1));
    2 * samples.clone().filter(|&&offset| catalog.source(Place { function, offset }).len() > 1).count() > samples.len()
}
