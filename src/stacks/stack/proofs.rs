//! Finds out afterwards who called the flow that ran on top of `[uncertain]`.
//!
//! A *stretch* is flow whose outermost known frame has the same unknown caller. Two rules name such callers:
//!
//! - **Proof.** A return from that frame shows the caller of the whole stretch.
//! - **Join.** A frame that is seen on both sides of a gap is taken to have stayed. Whatever ran in between is put on top
//!   of it, if its own frames fit the stack on either side.
//!
//! Say that `main;job` is on the stack at a gap. The flow after it runs in `job`, so its stretch *waits* at that *slot*
//! of the remembered stack. Once `main` is seen again, the stretch gets the frames from `main` up to that slot.
//!
//! The stack itself is left as it is. What is found goes out as [`Finding`]s.

use rustc_hash::FxHashMap;

use super::entry::{Link, StackEntry};
use super::frames::Frame;
use crate::code::{FunctionId, Place};
use crate::stacks::edge::Edge;
use crate::units::Pid;

/// So many unconnected parts of a stack are remembered across gaps.
const MAX_SEGMENTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StretchId(u32);

/// Each stretch gets one `Callers` or one `End`.
#[derive(Clone, Debug)]
pub enum Finding {
    Callers(StretchId, Callers),
    /// No more will be found. If the stack `is_complete`, the stretch has no caller.
    End {
        stretch: StretchId,
        is_complete: bool,
    },
    /// The function had a frame whose start or end was not seen. Even a function of the kernel may then be among any
    /// unknown callers in its process.
    MayBeHidden(FunctionId),
    /// The function was hidden by a marker that neither rule applies to.
    WasHidden(FunctionId),
}

/// A stretch ran on top of `frames`, and is part of the stretch `under` from now on.
#[derive(Clone, Debug)]
pub struct Callers {
    pub under: StretchId,
    /// The outermost first, which is the outermost frame of `under`. Empty if both stretches have the same one.
    pub frames: Vec<StackEntry>,
    /// What ties the stretch's own outermost frame to those.
    pub link: Link,
    pub is_join: bool,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// The process in which they are being made.
    pub pid: Pid,
    pub all: Vec<(Pid, Finding)>,
    stretches: u32,
}

impl Findings {
    pub fn add(&mut self, finding: Finding) {
        self.all.push((self.pid, finding));
    }

    pub fn add_each(&mut self, finding: fn(FunctionId) -> Finding, frames: &[Frame]) {
        frames.iter().filter_map(Frame::function).for_each(|function| self.add(finding(function)));
    }

    fn new_stretch(&mut self) -> StretchId {
        self.stretches = self.stretches.wrapping_add(1);
        StretchId(self.stretches)
    }

    fn join(&mut self, stretch: StretchId, under: StretchId, frames: Vec<StackEntry>, link: Link) {
        self.add(Finding::Callers(stretch, Callers { under, is_join: !frames.is_empty(), frames, link }));
    }
}

/// A frame from before a gap.
#[derive(Debug)]
struct Slot {
    entry: StackEntry,
    /// The stretch that is taken to have run in this frame. It gets the slots beneath once one of those is seen again.
    waiting: Option<StretchId>,
}

impl Slot {
    fn of(frame: &Frame) -> Slot {
        Slot { entry: frame.entry, waiting: None }
    }

    fn stretch(&mut self, findings: &mut Findings) -> StretchId {
        *self.waiting.get_or_insert_with(|| findings.new_stretch())
    }
}

/// The stack just after the latest gap, as far as later returns have shown it.
struct Start {
    /// The outermost first.
    frames: Vec<StackEntry>,
    /// The outermost frame of each function.
    positions: FxHashMap<FunctionId, usize>,
}

impl Start {
    fn new(mut frames: Vec<StackEntry>) -> Start {
        frames.reverse();
        let positions = frames.iter().enumerate().rev().filter_map(|(at, entry)| Some((entry.edge.function()?, at)));
        Start { positions: positions.collect(), frames }
    }

    fn position(&self, slot: &Slot) -> Option<usize> {
        self.positions.get(&slot.entry.edge.function()?).copied()
    }
}

#[derive(Debug)]
struct Open {
    stretch: StretchId,
    /// The frames of [`Start`], the innermost first.
    start: Vec<StackEntry>,
    /// The chains of tail calls that were open before the gap, by their return address.
    chains: FxHashMap<Place, Vec<StackEntry>>,
}

#[derive(Debug, Default)]
pub struct Proofs {
    open: Option<Open>,
    /// The stack before the latest gap, the outermost first. It is not known how one segment lies on another.
    segments: Vec<Vec<Slot>>,
    /// Whether the first segment starts at the bottom of the stack.
    is_complete: bool,
}

impl Proofs {
    pub fn stretch(&self) -> Option<StretchId> {
        self.open.as_ref().map(|open| open.stretch)
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.open.is_some() || !self.segments.is_empty()
    }

    /// The function of every frame that is remembered.
    pub fn functions(&self) -> impl Iterator<Item = FunctionId> {
        let start = self.open.iter().flat_map(|open| &open.start);
        self.segments.iter().flatten().map(|slot| &slot.entry).chain(start).filter_map(|entry| entry.edge.function())
    }

    /// `frames` are those above the marker.
    pub fn begin(&mut self, frames: &[Frame], findings: &mut Findings) {
        let chains = self.segments.iter().flat_map(|slots| slots.chunk_by(|_, next| next.entry.link == Link::Tail));
        let by_return = |chain: &[Slot]| match chain[0].entry.link {
            Link::Call { returns_to } => Some((returns_to, chain.iter().map(|slot| slot.entry).collect())),
            _ => None,
        };
        let chains = chains.filter(|chain| chain.len() > 1).filter_map(by_return).collect();
        let start = frames.iter().rev().map(|frame| frame.entry).collect();
        self.open = Some(Open { stretch: findings.new_stretch(), start, chains });
    }

    /// The outermost frame, whose edge is `returning`, has returned `to` a place by `link`.
    /// The code has shown the frames `between` the two.
    pub fn prove(
        &mut self,
        returning: Edge,
        to: Place,
        mut link: Link,
        between: Vec<StackEntry>,
        findings: &mut Findings,
    ) {
        let Some(open) = &mut self.open else { return };
        let mut frames = vec![StackEntry { edge: Edge::found(to.function), link: Link::Unseen }];
        // No return shows a function that has made a tail call. The chain before the gap does, by the same return
        // address.
        let chain = open.chains.get(&to).map_or(&[][..], Vec::as_slice);
        let is_its = |entry: &StackEntry| entry.edge.function() == returning.function() || entry.edge.is_replaceable();
        let joined = chain.iter().position(is_its).map_or(&[][..], |position| &chain[..position]);
        let is_join = !joined.is_empty() && (between.is_empty() || between.contains(&StackEntry::UNKNOWN));
        frames.extend(if is_join { joined } else { &between });
        if let [_, .., innermost] = frames[..] {
            link = if innermost == StackEntry::UNKNOWN { Link::Unseen } else { Link::Tail };
        }
        if let Some(outermost) = open.start.last_mut() {
            *outermost = outermost.linked_by(link);
        }
        open.start.extend(frames.iter().rev());
        let under = findings.new_stretch();
        let callers = Callers { under, is_join, frames, link };
        findings.add(Finding::Callers(std::mem::replace(&mut open.stretch, under), callers));
        let found = between.iter().filter_map(|entry| entry.edge.function()).chain([to.function]);
        found.for_each(|function| findings.add(Finding::MayBeHidden(function)));
    }

    /// The open stretch has turned out to have no caller.
    pub fn prove_complete(&mut self, findings: &mut Findings) {
        if let Some(Open { stretch, .. }) = self.open.take() {
            findings.add(Finding::End { stretch, is_complete: true });
        }
    }

    /// The flow is lost, with `frames` on the stack. They are remembered for a join.
    pub fn interrupt(&mut self, frames: &[Frame], findings: &mut Findings) {
        findings.add_each(Finding::MayBeHidden, frames);
        if frames.first().is_some_and(|first| !first.is_unknown()) {
            (self.segments, self.is_complete) = (vec![frames.iter().map(Slot::of).collect()], true);
        }
        self.close(frames, findings);
    }

    /// The thread leaves the stack, which has `frames`, for good. `is_startup` knows the functions that each thread
    /// calls only once, such as `main`: the frames beneath those cannot have changed.
    pub fn end(&mut self, frames: &[Frame], findings: &mut Findings, mut is_startup: impl FnMut(FunctionId) -> bool) {
        self.close(frames, findings);
        if let Some(slots) = self.segments.first_mut().filter(|_| self.is_complete) {
            let is_fixed = |slot: &Slot| slot.entry.edge.function().is_some_and(&mut is_startup);
            let fixed = slots.iter().rposition(is_fixed).unwrap_or(0);
            let mut others = slots.split_off(fixed + 1);
            collapse(slots, 0, &Start::new(Vec::new()), findings);
            let stretch = slots[0].waiting.take();
            stretch.into_iter().for_each(|stretch| findings.add(Finding::End { stretch, is_complete: true }));
            slots.append(&mut others);
        }
        std::mem::take(self).segments.into_iter().for_each(|slots| give_up(slots, findings));
    }

    /// Ends the open stretch, whose last stack is `frames`, and looks for its outermost function among the slots.
    ///
    /// If a slot fits, the stretch waits at that slot, and its frames replace the slots above. If none does, its frames
    /// become a segment of their own, which a later stretch may connect to the rest.
    fn close(&mut self, frames: &[Frame], findings: &mut Findings) {
        let Some(Open { stretch, start, .. }) = self.open.take() else { return };
        let start = Start::new(start);
        let mut own: Vec<Slot> = frames.iter().skip(1).map(Slot::of).collect();
        let home = self.segments.iter().enumerate().rev().find_map(|(index, slots)| Some((index, fit(slots, &start)?)));
        let Some((index, position)) = home.filter(|_| !own.is_empty()) else {
            // A remembered function that has been seen again still settles the stretches that wait above it.
            for slots in &mut self.segments {
                if let Some(position) = slots.iter().position(|slot| start.position(slot).is_some()) {
                    collapse(slots, position, &start, findings);
                }
            }
            match own.first_mut() {
                Some(outermost) => outermost.waiting = Some(stretch),
                None => return findings.add(Finding::End { stretch, is_complete: false }),
            }
            // The first segment stays, since only it can reach the bottom of the stack.
            if self.segments.len() == MAX_SEGMENTS {
                give_up(self.segments.remove(1), findings);
            }
            return self.segments.push(own);
        };

        // The segments above the one that fits have been left. If returns have shown the outermost function of one,
        // they have shown its callers too. Otherwise those stay unknown.
        for mut slots in self.segments.drain(index + 1..) {
            if let Some(called) = start.position(&slots[0]) {
                collapse(&mut slots, 0, &start, findings);
                let (frames, link) = (start.frames[..called].to_vec(), start.frames[called].link);
                slots[0]
                    .waiting
                    .take()
                    .into_iter()
                    .for_each(|waiting| findings.join(waiting, stretch, frames.clone(), link));
            }
            give_up(slots, findings);
        }
        let slots = &mut self.segments[index];
        let function = slots[position].entry.edge.function();
        let is_recursive = slots[position + 1..].iter().any(|slot| slot.entry.edge.function() == function);
        collapse(slots, position, &start, findings);
        slots.truncate(position + 1);
        let (slot, under) = (slots[position].entry, slots[position].stretch(findings));
        if is_recursive {
            // It is not known in which of the function's frames the stretch ran.
            findings.join(stretch, under, vec![StackEntry::UNKNOWN], Link::Unseen);
            slots[position].entry = StackEntry { link: slot.link, ..StackEntry::UNKNOWN };
        } else {
            findings.join(stretch, under, Vec::new(), Link::Unseen);
            // A computed tail call may have replaced the slot's function meanwhile.
            let last = own.remove(0).entry;
            if last.edge.function() != function {
                slots[position].entry = last.linked_by(slot.link);
            }
        }
        slots.append(&mut own);
    }
}

/// The outermost of `slots` that may be the outermost frame of `start`.
fn fit(slots: &[Slot], start: &Start) -> Option<usize> {
    let position = slots.iter().position(|slot| start.position(slot) == Some(0))?;
    // A stretch's outermost frame counts as replaceable, and a chain of tail calls holds only one such frame.
    let chain = Edge::chain(slots[..=position].iter().rev().map(|slot| slot.entry.edge));
    chain.skip(1).all(|(_, is_replaceable)| !is_replaceable).then_some(position)
}

/// The slot at `position` has been seen again, so the stretches that wait above it are joined to it.
fn collapse(slots: &mut [Slot], position: usize, start: &Start, findings: &mut Findings) {
    let functions = |entries: &[StackEntry]| Vec::from_iter(entries.iter().map(|entry| entry.edge.function()));
    for index in position + 1..slots.len() {
        let Some(stretch) = slots[index].waiting.take() else { continue };
        let mut frames: Vec<StackEntry> = slots[position..index].iter().map(|slot| slot.entry).collect();
        let mut link = slots[index].entry.link;
        // If its function has other callers after the gap, the stretch may have had either.
        let after = start.position(&slots[position]).zip(start.position(&slots[index]));
        let after = after.and_then(|(from, to)| start.frames.get(from..to));
        if after.is_some_and(|after| functions(after) != functions(&frames)) {
            (frames, link) = (vec![frames[0], StackEntry::UNKNOWN], Link::Unseen);
        }
        let under = slots[position].stretch(findings);
        findings.join(stretch, under, frames, link);
    }
}

fn give_up(slots: Vec<Slot>, findings: &mut Findings) {
    for stretch in slots.into_iter().filter_map(|slot| slot.waiting) {
        findings.add(Finding::End { stretch, is_complete: false });
    }
}
