//! One PSB period as arrays, from which the flow can be read without parsing: its TNT bits, its *items* (TIPs and
//! events) and its timestamps.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use crate::pt::clock::Stamp;
use crate::units::{Address, Tsc};
use crate::x86::Mode;

/// One address space on one virtual CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guest {
    /// The VMCS's address, with the lowest bit set, since a trace need not give one.
    pub(super) vmcs: NonZeroU64,
    /// CR3 without the PCID, and without the bit by which PTI tells a process's two tables apart.
    pub(super) page_tables: u64,
}

/// Where code runs, and in which width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub address: Address,
    pub mode: Mode,
    pub guest: Option<Guest>,
}

impl Position {
    pub fn in_host(address: Address, mode: Mode) -> Position {
        Position { address, mode, guest: None }
    }

    #[inline]
    pub fn moved_to(self, address: Address) -> Position {
        Position { address, ..self }
    }
}

/// A packet that belongs to an instruction which is no branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NonBranch {
    /// The flow passed this address.
    Fup(Address),
    /// A PTWRITE, at this address or else the next that runs.
    Ptwrite { at: Option<Address>, value: u64 },
    /// The guest's next write to CR3 changed its address space.
    Pip(Guest),
}

/// Anything that concerns the flow, other than a TNT bit or a plain TIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceEvent {
    /// Tracing came on, or went on after an overflow.
    Start(Position),
    /// Tracing went off at the next branch that needs a packet, or at a direct one that goes to `to`.
    Stop {
        to: Option<Address>,
        /// Whether a write to CR3 has just been reported, and so cannot be what ended the trace.
        after_paging: bool,
    },
    /// The flow left `from` before executing it; tracing went off unless there is a `to`.
    Async {
        from: Address,
        to: Option<Position>,
        /// Whether a transaction was rolled back.
        is_abort: bool,
    },
    /// The TIP of a far branch that changed the mode or entered a guest.
    Far(Position),
    NonBranch(NonBranch),
    /// A PSB+, and where the flow was if tracing was on.
    Sync(Option<Position>),
    /// The processor dropped packets.
    Overflow,
    /// The bytes were not packets, and everything up to the next PSB was passed over.
    Corrupt,
    /// The bytes up to here have been decoded before.
    Cut,
    End,
}

impl TraceEvent {
    /// Where the flow is after this event, if it says.
    pub fn target(self) -> Option<Address> {
        match self {
            TraceEvent::Start(to) | TraceEvent::Far(to) => Some(to.address),
            TraceEvent::Async { to, .. } | TraceEvent::Sync(to) => Some(to?.address),
            _ => None,
        }
    }
}

/// A TIP or an event, and its place among the TNT bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct ScanItem {
    /// The TIP's address, or the event's index. Generated code reads it at offset zero.
    value: u64,
    /// How many TNT bits came before it in the trace. The branch of a deferred TIP ran before some of them.
    pub bit: u32,
    is_tip: bool,
}

impl ScanItem {
    #[inline]
    pub fn tip(self) -> Option<Address> {
        self.is_tip.then_some(Address(self.value))
    }
}

/// How many of a period's TNT bits and items have been used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub bit: u32,
    pub item: u32,
}

impl Cursor {
    /// How many TNT bits and items precede it.
    #[inline]
    pub fn ordinal(self) -> u32 {
        self.bit + self.item
    }
}

/// What the scanner found from one PSB+ to the end of the next. The last item is always an event.
#[derive(Clone, Debug, Default)]
pub struct PsbPeriod {
    /// One for each ordinal. That of an item means nothing.
    bits: Vec<u8>,
    /// The latest bits, some of which share a byte with those to come.
    recent: u64,
    /// How many TNT bits and items there are.
    length: u32,
    /// Those from `item_count` on are spare.
    items: Vec<ScanItem>,
    item_count: usize,
    events: Vec<(TraceEvent, Stamp)>,
    /// The first is the time at the start. The one after `last_mark` is never reached, and further ones are spare.
    marks: Vec<Mark>,
    last_mark: usize,
    mark_index: Vec<MarkBitmap>,
}

/// A reading of the clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Mark {
    pub time: Option<Tsc>,
    /// The first that it holds for: that of the cursor just after the next TNT bit or item. It stands between the other
    /// two, or else the compiler would copy those as one vector, which must wait for their separate stores.
    pub ordinal: u32,
    pub cycles: u64,
}

impl Mark {
    #[inline]
    fn new(ordinal: u32, Stamp { time, cycles }: Stamp) -> Mark {
        Mark { time, ordinal, cycles }
    }

    #[inline]
    fn stamp(&self) -> Stamp {
        Stamp { time: self.time, cycles: self.cycles }
    }
}

/// The marks among 32 ordinals.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MarkBitmap {
    pub bitmap: u32,
    /// The index of the last mark before them.
    pub before: u32,
}

/// A period's timestamps. A loop that holds this keeps the arrays' addresses in registers.
#[derive(Clone, Copy, Debug)]
pub struct Stamps<'a> {
    /// The last only ends them.
    pub marks: &'a [Mark],
    /// For each ordinal up to the period's end.
    pub index: &'a [MarkBitmap],
}

impl Stamps<'_> {
    #[inline]
    fn mark_before(self, ordinal: u32) -> usize {
        let MarkBitmap { bitmap, before } = self.index[ordinal as usize / 32];
        (before + (bitmap << (31 - ordinal % 32)).count_ones()) as usize
    }

    /// The first ordinal after this one that may have another time.
    #[inline]
    pub fn next_mark(self, ordinal: u32) -> u32 {
        self.marks[self.mark_before(ordinal) + 1].ordinal
    }

    /// The time of the last of the first `ordinal` TNT bits and items.
    #[inline]
    pub fn at(self, ordinal: u32) -> Stamp {
        self.marks[self.mark_before(ordinal)].stamp()
    }
}

/// The end of a period's arrays, for a scanner that writes whole vectors past it and then moves it.
pub(super) struct End<'a> {
    pub bits: &'a mut [u8],
    pub recent: &'a mut u64,
    pub length: &'a mut u32,
    pub items: &'a mut [ScanItem],
    pub item_count: &'a mut usize,
}

impl PsbPeriod {
    /// One call of `push_bits` writes within so many.
    const PUSHED_BYTES: usize = 64 + 8;

    pub(super) fn clear(&mut self, now: Stamp) {
        self.length = 0;
        self.item_count = 0;
        self.events.clear();
        self.last_mark = 0;
        self.reserve(1);
        self.marks[0] = Mark::new(0, now);
    }

    /// Makes room for the bits and the marks of so many `packets`. One of them may be a long TNT.
    #[inline]
    pub(super) fn reserve(&mut self, packets: usize) {
        let bytes = self.length as usize / 8 + packets + PsbPeriod::PUSHED_BYTES;
        if self.bits.len() < bytes {
            self.bits.resize(2 * bytes, 0);
        }
        let marks = self.last_mark + packets + 2;
        if self.marks.len() < marks {
            self.marks.resize(marks + marks / 2, Mark::default());
        }
    }

    fn reserve_items(&mut self, count: usize) {
        if self.items.len() < self.item_count + count {
            self.items.resize(2 * (self.item_count + count), ScanItem { value: 0, bit: 0, is_tip: false });
        }
    }

    /// Has room for so many `packets`, of which so many are `tips`.
    pub(super) fn end_with_room(&mut self, packets: usize, tips: usize) -> End<'_> {
        self.reserve(packets);
        self.reserve_items(tips);
        let PsbPeriod { bits, recent, length, items, item_count, .. } = self;
        End { bits, recent, length, items, item_count }
    }

    fn marks(&self) -> &[Mark] {
        &self.marks[..=self.last_mark]
    }

    #[inline]
    pub fn end(&self) -> Cursor {
        let item = self.item_count as u32;
        Cursor { bit: self.length - item, item }
    }

    /// Appends up to eight groups of up to 56 bits, each with its count. There must be room for them.
    /// Returns the ordinal after each.
    #[inline(always)]
    pub(super) fn push_bits<const N: usize>(&mut self, groups: [(u64, u32); N]) -> [u32; N] {
        let room: &mut [u8; PsbPeriod::PUSHED_BYTES] =
            self.bits[self.length as usize / 8..].first_chunk_mut().expect("room has been reserved");
        let (mut recent, first, mut bit) = (self.recent, self.length & !7, self.length & 7);
        let mut ends = [0; N];
        for index in 0..N {
            let (bits, count) = groups[index];
            recent = recent << count | bits;
            let aligned = recent.rotate_right((bit & 7) + count);
            room[bit as usize / 8 % 64..][..8].copy_from_slice(&aligned.to_be_bytes());
            bit += count;
            ends[index] = first + bit;
        }
        (self.recent, self.length) = (recent, first + bit);
        ends
    }

    /// Appends a TIP for each of `packets`, whose own bits must have been pushed. `read` gives the number of TNT bits
    /// before it, and its address.
    #[inline(always)]
    pub(super) fn push_tips<T>(&mut self, packets: &[T], mut read: impl FnMut(&T) -> (u32, Address)) {
        self.reserve_items(packets.len());
        let first = self.item_count;
        self.item_count += packets.len();
        for (item, packet) in self.items[first..].iter_mut().zip(packets) {
            let (bit, Address(value)) = read(packet);
            *item = ScanItem { value, bit, is_tip: true };
        }
    }

    pub(super) fn push_tip(&mut self, address: Address) {
        self.push_item(address.0, true);
    }

    pub(super) fn push_event(&mut self, event: TraceEvent, now: Stamp) {
        self.push_item(self.events.len() as u64, false);
        self.events.push((event, now));
    }

    fn push_item(&mut self, value: u64, is_tip: bool) {
        let bit = self.end().bit;
        self.reserve(1);
        self.push_bits([(1, 1)]);
        self.push_tips(&[()], |()| (bit, Address(value)));
        self.items[self.item_count - 1].is_tip = is_tip;
    }

    /// Appends a mark for each of the timing `packets`, for which there must be room. `read` gives its ordinal, and the
    /// clock after it.
    #[inline(always)]
    pub(super) fn push_times<T>(&mut self, packets: &[T], mut read: impl FnMut(&T) -> (u32, Stamp)) {
        let marks = &mut self.marks[..];
        let mut last = self.last_mark;
        let mut last_ordinal = marks[last].ordinal;
        for packet in packets {
            let (before, now) = read(packet);
            // Of the readings with no TNT bit or item between them, only the last is kept.
            last += usize::from(before + 1 != last_ordinal);
            last_ordinal = before + 1;
            marks[last] = Mark::new(last_ordinal, now);
        }
        self.last_mark = last;
    }

    #[inline(always)]
    pub(super) fn index_times(&mut self) {
        self.reserve(1);
        self.mark_index.clear();
        self.mark_index.resize((self.length + 1) as usize / 32 + 1, MarkBitmap::default());
        for &Mark { ordinal, .. } in &self.marks[1..=self.last_mark] {
            self.mark_index[ordinal as usize / 32].bitmap |= 1 << (ordinal % 32);
        }
        self.marks[self.last_mark + 1].ordinal = u32::MAX;
        let mut earlier = 0;
        for MarkBitmap { bitmap, before } in &mut self.mark_index {
            *before = earlier;
            earlier += bitmap.count_ones();
        }
    }

    /// A bit for each ordinal, the oldest in the highest bit of the first byte. That of an item means nothing.
    pub fn bits(&self) -> &[u8] {
        &self.bits[..self.length.div_ceil(8) as usize]
    }

    /// Whether a deferred TIP has been used `at` the cursor, and not yet all TNT bits that precede it in the trace.
    #[inline]
    pub fn is_ahead_of_tnt(&self, at: Cursor) -> bool {
        self.items[..at.item as usize].last().is_some_and(|last| last.bit > at.bit)
    }

    /// The next TNT bit, unless an item comes before it.
    #[inline]
    pub fn due_tnt(&self, at: Cursor) -> Option<bool> {
        self.item(at).filter(|item| at.bit < item.bit)?;
        let items_before = match self.is_ahead_of_tnt(at) {
            true => self.items().partition_point(|item| item.bit <= at.bit),
            false => at.item as usize,
        };
        let ordinal = at.bit as usize + items_before;
        Some(self.bits[ordinal / 8] << (ordinal % 8) >= 0x80)
    }

    #[inline]
    pub fn items(&self) -> &[ScanItem] {
        &self.items[..self.item_count]
    }

    /// The next item, or `None` when all have been used.
    #[inline]
    pub fn item(&self, at: Cursor) -> Option<ScanItem> {
        self.items().get(at.item as usize).copied()
    }

    /// The event that `item` stands for, and its time.
    pub fn event(&self, item: ScanItem) -> Option<(TraceEvent, Stamp)> {
        item.tip().is_none().then(|| self.events[item.value as usize])
    }

    #[inline]
    pub fn stamps(&self) -> Stamps<'_> {
        Stamps { marks: &self.marks[..self.last_mark + 2], index: &self.mark_index }
    }

    #[inline]
    pub fn stamp(&self, ordinal: u32) -> Stamp {
        self.stamps().at(ordinal)
    }

    #[inline]
    pub fn last_stamp(&self) -> Stamp {
        self.marks[self.last_mark].stamp()
    }

    /// From the first time to the last.
    pub fn times(&self) -> RangeInclusive<Option<Tsc>> {
        self.marks[0].time..=self.last_stamp().time
    }

    /// The first time in the period that is later than that of `at`.
    pub fn next_time(&self, at: Cursor) -> Option<Tsc> {
        let mut times = self.marks()[self.stamps().mark_before(at.ordinal())..].iter().map(|mark| mark.time);
        let now = times.next()?;
        times.find(|&time| time > now)?
    }
}

#[cfg(any(fuzzing, test))]
impl PartialEq for PsbPeriod {
    fn eq(&self, other: &PsbPeriod) -> bool {
        let bit = |period: &PsbPeriod, ordinal: usize| period.bits[ordinal / 8] << (ordinal % 8) >> 7;
        self.length == other.length
            && (0..self.length as usize).all(|ordinal| bit(self, ordinal) == bit(other, ordinal))
            && self.items() == other.items()
            && self.events == other.events
            && self.marks() == other.marks()
    }
}
