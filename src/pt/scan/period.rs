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

/// A TIP or an event, and its place among the TNT bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanItem {
    /// The TIP's address, or the event's index.
    value: u64,
    /// How many TNT bits came before it in the trace. The branch of a deferred TIP ran before some of them.
    pub bit: u32,
    /// The flow can be followed without regard to this item while it has used fewer TNT bits than this. For a TIP that
    /// is `bit + 1`. For an event it is `bit`, since the event can strike at any instruction after the last bit.
    pub horizon: u32,
}

impl ScanItem {
    #[inline]
    pub fn tip(self) -> Option<Address> {
        (self.horizon != self.bit).then_some(Address(self.value))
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
    bits: Vec<u8>,
    /// The latest TNT bits, some of which share a byte with those to come.
    recent: u64,
    end: Cursor,
    items: Vec<ScanItem>,
    events: Vec<(TraceEvent, Stamp)>,
    /// Each reading of the clock, with the first ordinal that it holds for: that of the cursor just after the next TNT
    /// bit or item. The first mark is the time at the start. Those after `last_mark` are spare.
    marks: Vec<(u32, Stamp)>,
    last_mark: usize,
    /// For each 32 ordinals, a bitmap of those with a mark, and the index of the last mark before them.
    mark_index: Vec<(u32, u32)>,
}

/// A period's timestamps. A loop that holds this keeps the arrays' addresses in registers.
#[derive(Clone, Copy, Debug)]
pub struct Stamps<'a> {
    marks: &'a [(u32, Stamp)],
    index: &'a [(u32, u32)],
}

impl Stamps<'_> {
    #[inline]
    fn mark_before(self, ordinal: u32) -> usize {
        let (bitmap, before) = self.index[ordinal as usize / 32];
        (before + (bitmap << (31 - ordinal % 32)).count_ones()) as usize
    }

    /// The time of the last of the first `ordinal` TNT bits and items.
    #[inline]
    pub fn at(self, ordinal: u32) -> Stamp {
        self.marks[self.mark_before(ordinal)].1
    }
}

impl PsbPeriod {
    /// Spare marks, and spare bytes after the TNT bits: enough for one window of the vector scanner, and to read eight
    /// bytes from the last.
    const SLACK: usize = 128;

    pub(super) fn clear(&mut self, now: Stamp) {
        self.end = Cursor::default();
        self.items.clear();
        self.events.clear();
        self.last_mark = 0;
        self.reserve();
        self.marks[0] = (0, now);
    }

    #[inline]
    pub(super) fn reserve(&mut self) {
        let bytes = self.end.bit as usize / 8 + PsbPeriod::SLACK;
        if self.bits.len() < bytes {
            self.bits.resize(2 * bytes, 0);
        }
        let marks = self.last_mark + PsbPeriod::SLACK;
        if self.marks.len() < marks {
            self.marks.resize(2 * marks, (0, Stamp::default()));
        }
    }

    fn marks(&self) -> &[(u32, Stamp)] {
        &self.marks[..=self.last_mark]
    }

    #[inline]
    pub(super) fn end(&self) -> Cursor {
        self.end
    }

    /// Appends groups of up to 56 TNT bits, each with its count. There must be room for them.
    #[inline(always)]
    pub(super) fn push_bits<const N: usize>(&mut self, groups: [(u64, u32); N]) {
        let (mut recent, mut bit) = (self.recent, self.end.bit);
        let bytes = &mut self.bits[..];
        for (bits, count) in groups {
            recent = recent << count | bits;
            let aligned = recent.rotate_right((bit & 7) + count);
            let byte = bit as usize / 8;
            bytes[byte..byte + 8].copy_from_slice(&aligned.to_be_bytes());
            bit += count;
        }
        (self.recent, self.end.bit) = (recent, bit);
    }

    /// Appends TIPs, each with the number of TNT bits before it.
    #[inline(always)]
    pub(super) fn push_tips(&mut self, tips: impl Iterator<Item = (u32, Address)>) {
        self.items.extend(tips.map(|(bit, address)| ScanItem { value: address.0, bit, horizon: bit + 1 }));
        self.end.item = self.items.len() as u32;
    }

    pub(super) fn push_event(&mut self, event: TraceEvent, now: Stamp) {
        let bit = self.end.bit;
        self.items.push(ScanItem { value: self.events.len() as u64, bit, horizon: bit });
        self.events.push((event, now));
        self.end.item += 1;
    }

    /// Appends the clock's readings after timing packets, each with its packet's ordinal. There must be room for them.
    #[inline(always)]
    pub(super) fn push_times(&mut self, readings: impl Iterator<Item = (u32, Stamp)>) {
        let marks = &mut self.marks[..];
        let mut last = self.last_mark;
        let mut last_ordinal = marks[last].0;
        for (before, now) in readings {
            // Of the readings with no TNT bit or item between them, only the last is kept.
            last += usize::from(before + 1 != last_ordinal);
            last_ordinal = before + 1;
            marks[last] = (last_ordinal, now);
        }
        self.last_mark = last;
    }

    #[inline(always)]
    pub(super) fn index_times(&mut self) {
        self.reserve();
        self.mark_index.clear();
        self.mark_index.resize((self.end.bit + self.end.item + 1) as usize / 32 + 1, (0, 0));
        for &(ordinal, _) in &self.marks[1..=self.last_mark] {
            self.mark_index[ordinal as usize / 32].0 |= 1 << (ordinal % 32);
        }
        let mut earlier = 0;
        for (bitmap, before) in &mut self.mark_index {
            *before = earlier;
            earlier += bitmap.count_ones();
        }
    }

    /// The TNT bits, the oldest in the highest bit of the first byte, and then eight spare bytes or more.
    #[inline]
    pub fn tnt_bytes(&self) -> &[u8] {
        &self.bits
    }

    /// The 57 or more TNT bits from `bit` on, the oldest highest. Past the last one they are arbitrary.
    pub fn tnt_window(&self, bit: u32) -> u64 {
        let word = self.bits.get(bit as usize / 8..).and_then(<[u8]>::first_chunk);
        word.map_or(0, |&word| u64::from_be_bytes(word) << (bit & 7))
    }

    pub fn items(&self) -> &[ScanItem] {
        &self.items
    }

    /// The next item, or `None` when all have been used.
    #[inline]
    pub fn item(&self, at: Cursor) -> Option<ScanItem> {
        self.items.get(at.item as usize).copied()
    }

    /// The event that `item` stands for, and its time.
    pub fn event(&self, item: ScanItem) -> Option<(TraceEvent, Stamp)> {
        item.tip().is_none().then(|| self.events[item.value as usize])
    }

    #[inline]
    pub fn stamps(&self) -> Stamps<'_> {
        Stamps { marks: &self.marks, index: &self.mark_index }
    }

    #[inline]
    pub fn stamp(&self, ordinal: u32) -> Stamp {
        self.stamps().at(ordinal)
    }

    #[inline]
    pub fn last_stamp(&self) -> Stamp {
        self.marks[self.last_mark].1
    }

    /// From the first time to the last.
    pub fn times(&self) -> RangeInclusive<Option<Tsc>> {
        self.marks[0].1.time..=self.last_stamp().time
    }

    /// The first time in the period that is later than that of `at`.
    pub fn next_time(&self, at: Cursor) -> Option<Tsc> {
        let mut times = self.marks()[self.stamps().mark_before(at.ordinal())..].iter().map(|(_, stamp)| stamp.time);
        let now = times.next()?;
        times.find(|&time| time > now)?
    }
}

#[cfg(any(fuzzing, test))]
impl PartialEq for PsbPeriod {
    fn eq(&self, other: &PsbPeriod) -> bool {
        let same_bits = (0..self.end.bit).all(|bit| (self.tnt_window(bit) ^ other.tnt_window(bit)) >> 63 == 0);
        same_bits
            && self.end == other.end
            && self.items == other.items
            && self.events == other.events
            && self.marks() == other.marks()
    }
}
