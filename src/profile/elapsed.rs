//! Gives the time between a thread's runs to the functions on its stack.
//!
//! A pass does so as each absence ends. A query that decodes only some pieces would miss a thread that sleeps through
//! them, so the index keeps all absences, with their stacks.

use rustc_hash::FxHashMap;

use super::absences::{Absence, Absences, Ended, Next, Timekeeping};
use super::builder::{Builder, Hindsight};
use super::result::Elapsed;
use crate::code::Space;
use crate::flow::{Arrival, Sum};
use crate::stacks::{Arrived, Change, Counts, Edge, Layer, Marker, Membership, Node, Run, StreamEvent, TaskId};
use crate::stream::Cpus;
use crate::units::{Ticks, Tsc};

impl Builder<'_> {
    /// Only for a profile that is reported once, at the end.
    pub fn count_elapsed_time(&mut self) {
        // A thread waits in the kernel's frames, where those are traced.
        if self.profile.setup.traces_kernel && !self.profile.selection.has_space(Space::Kernel) {
            return;
        }
        self.profile.elapsed = Some(Elapsed::default());
        // A thread that seems absent may be running on a CPU that is not traced.
        let (setup, absences) = (&self.profile.setup, Absences::new(self.profile.setup.traces_kernel));
        self.timekeeping = (setup.cpus == Cpus::All).then(|| Timekeeping { absences, ..Timekeeping::default() });
    }

    /// Comes before the threads hear of `event`.
    pub(super) fn keep_time(&mut self, event: &StreamEvent) {
        let (Some(Timekeeping { absences, .. }), setup) = (&mut self.timekeeping, &self.profile.setup) else { return };
        match event {
            StreamEvent::Change(thread, change) => match (TaskId::new(*thread, None), change) {
                (id, Change::WasOffCpu(wait) | Change::IsOffCpu(wait)) => absences.add_wait(id, wait),
                (id, Change::Born { .. }) => self.end_absence(id, Next::Nothing { after: None }),
                (id, Change::Execed(_)) if !setup.traces_kernel => {
                    self.end_absence(id, Next::Nothing { after: self.threads.now })
                }
                (id, Change::Exited) => self.end_absence(id, Next::Nothing { after: self.threads.now }),
                _ => {}
            },
            StreamEvent::Gap(gap) => {
                let [start, end] = [gap.start_ns, gap.end_ns].map(|time| setup.tsc(time?));
                absences.add_gap(gap, Tsc::order(start)..end.unwrap_or(Tsc::NEVER));
            }
            StreamEvent::Unpaused => self.end_absences(),
            StreamEvent::Unordered => self.timekeeping = None,
            _ => {}
        }
    }

    #[inline]
    pub(super) fn end_absence(&mut self, id: TaskId, next: Next) {
        match self.timekeeping.as_mut().map(|timekeeping| timekeeping.absences.end(id, next)) {
            Some(Ended::Counted(absence)) => self.add_absence(absence),
            Some(Ended::Unknown) => self.top(id).into_iter().for_each(|top| self.mark_frames(top, Node::TOP)),
            Some(Ended::Nothing) | None => {}
        }
    }

    fn end_absences(&mut self) {
        for id in self.timekeeping.as_ref().map(|timekeeping| timekeeping.absences.tasks()).unwrap_or_default() {
            self.end_absence(id, Next::Nothing { after: self.threads.now });
        }
    }

    fn top(&mut self, id: TaskId) -> Option<Node> {
        Some(self.threads.stack(id, Layer::Host)?.current())
    }

    /// Comes before `run` arrives in task `id`. Returns the stack that it may suspend.
    #[inline]
    pub(super) fn time_before_run(&mut self, id: TaskId, Run { opening, .. }: &Run) -> Option<Node> {
        self.end_absence(id, Next::Run { time: opening.stamp.time, at: opening.at });
        matches!(opening.how, Arrival::Yield | Arrival::StackSwitch { .. }).then(|| self.top(id)).flatten()
    }

    /// Comes once `run` has `arrived`. `before` is what [`Builder::time_before_run`] has returned.
    #[inline]
    pub(super) fn time_of_arrival(&mut self, id: TaskId, run: &Run, arrived: Arrived, before: Option<Node>) {
        let thread = run.opening.thread;
        if let Some(before) = before.filter(|_| self.threads.has_coroutines(thread.pid))
            && let Some(after) = self.top(id)
        {
            self.mark_frames(before, after);
        }
        let Some(Timekeeping { absences, .. }) = &mut self.timekeeping else { return };
        let unplaced = absences.take_unplaced(id, thread, run.opening.stamp.time);
        absences.begin(id, run);
        unplaced.into_iter().filter(|_| !arrived.is_call).for_each(|absence| self.add_absence(absence));
    }

    /// The calls on the stack `from` go on uncounted, but for those that the stack `to` has too.
    fn mark_frames(&mut self, mut from: Node, mut to: Node) {
        let Some(elapsed) = &mut self.profile.elapsed else { return };
        let tree = &self.profile.tree;
        while from != to {
            if tree.depth(to) > tree.depth(from) {
                to = tree.caller(to);
            } else {
                elapsed.lower_bounds.extend(tree.function(from));
                from = tree.caller(from);
            }
        }
    }

    fn selected_time(&self, absence: &Absence) -> Option<Ticks> {
        let span = Ticks::shared(&absence.time, &self.threads.selector.window);
        (span != Ticks(0) && self.profile.selection.has_thread(absence.thread)).then_some(span)
    }

    /// The stack of its task is the one that stood still.
    fn add_absence(&mut self, absence: Absence) {
        let Some(span) = self.selected_time(&absence) else { return };
        let Some(stack) = self.threads.stack(absence.task, Layer::Host) else { return };
        let (node, stretch, starts_unknown) = (stack.current(), stack.stretch(), stack.starts_unknown());
        let can_defer = self.deferred.as_ref().is_some_and(|deferred| !deferred.is_full());
        let Some(timekeeping) = &mut self.timekeeping else { return };
        match &mut self.hindsight {
            Hindsight::Recording(recorder) if timekeeping.has_tree => {
                recorder.add_absence(absence.clone(), &mut self.threads)
            }
            Hindsight::Recording(recorder) => return recorder.add_absence(absence, &mut self.threads),
            Hindsight::Known(_) => return,
            &mut Hindsight::OnDemand(find) if stretch.is_some() && !can_defer => return self.learn(find()),
            Hindsight::OnDemand(_) => drop(timekeeping.counted_until.insert(absence.task, absence.time.end)),
            Hindsight::None => {}
        }
        let is_in_table = stretch.filter(|_| !timekeeping.has_tree);
        let Some(parts) = self.parts_of(&absence, span, node) else { return };
        let tree = &mut self.profile.tree;
        match (self.deferred.as_mut().filter(|_| starts_unknown), is_in_table) {
            (Some(deferred), _) => {
                parts.into_iter().for_each(|(node, own)| _ = deferred.add(stretch, node, own, tree));
                // A run that comes to this node later is no longer the first there, and would not note its functions.
                if let Some(stretch) = stretch {
                    self.unproved.table(stretch, absence.thread.pid).traced.add(
                        node,
                        &[],
                        tree,
                        &mut self.profile.catalog,
                    );
                }
            }
            (None, Some(stretch)) => {
                let sum = tree.stack(node).find_map(|node| Some(Sum::of_time(tree.function(node)?, span, span)));
                let table = &mut self.unproved.table(stretch, absence.thread.pid).untraced;
                table.add(node, sum.as_slice(), tree, &mut self.profile.catalog);
            }
            (None, None) => parts.into_iter().for_each(|(node, own)| tree.counts(node).add(own)),
        }
    }

    /// The nodes that get `span` of `absence`: that of its stack, and its `[off CPU]`. `None` if it is not selected.
    fn parts_of(&mut self, absence: &Absence, span: Ticks, node: Node) -> Option<[(Node, Counts); 2]> {
        let function = self.profile.tree.stack(node).find_map(|node| self.profile.tree.function(node))?;
        if self.membership(node, function) != Membership::Inside {
            return None;
        }
        let (elapsed, mut off_cpu) = (self.profile.elapsed.as_mut()?, Ticks(0));
        for (part, wait) in absence.waits_in(&self.threads.selector.window) {
            off_cpu = (off_cpu + part).min(span);
            if part > elapsed.longest_wait.as_ref().map_or(Ticks(0), |&(longest, ..)| longest) {
                elapsed.longest_wait = Some((part, node, wait.clone()));
            }
        }
        elapsed.off_cpu += off_cpu;
        let away = if off_cpu == Ticks(0) { node } else { self.profile.tree.child(node, Edge::marker(Marker::OffCpu)) };
        let untraced = |untraced| Counts { untraced, ..Counts::default() };
        Some([(node, untraced(span - off_cpu)), (away, untraced(off_cpu))])
    }

    /// The stream has ended, and the threads still have their stacks.
    pub(super) fn finish_time(&mut self) {
        self.end_absences();
        let (Hindsight::Known(starts), Some(timekeeping)) = (&self.hindsight, self.timekeeping.take()) else { return };
        let starts = *starts;
        self.profile.elapsed.iter_mut().for_each(|own| own.lower_bounds.clone_from(&starts.elapsed_lower_bounds));
        let mut nodes = FxHashMap::default();
        for (absence, name, stack) in starts.absences(self.threads.selector.window.clone()) {
            let is_counted = timekeeping.counted_until.get(&absence.task) >= Some(&absence.time.end);
            let Some(span) = self.selected_time(&absence).filter(|_| !is_counted) else { continue };
            let tree = &mut self.profile.tree;
            let node = *nodes.entry((name, stack)).or_insert_with_key(|(name, _)| {
                let (tops, root) = (Vec::from_iter(starts.table.unwind(stack)), tree.root(name));
                tops.iter().rev().fold(root, |caller, (_, top)| top.entry.node_under(caller, tree))
            });
            for (node, own) in self.parts_of(&absence, span, node).into_iter().flatten() {
                self.profile.tree.counts(node).add(own);
            }
        }
    }
}
