//! Reads packets into a [`PsbPeriod`]: binds FUPs, expands addresses and keeps the time.

mod avx2;
mod avx512;
mod bind;
mod period;
mod state;
#[cfg(test)]
mod tests;
mod timing;

use std::sync::LazyLock;

use memchr::memmem;
pub use period::{Cursor, Guest, Mark, MarkBitmap, NonBranch, Position, PsbPeriod, ScanItem, TraceEvent};
use state::{Machine, Pending};

use super::clock::Clock;
use super::errata::Errata;
use super::packet::{BadPacket, OVF, Parser};
use super::sync::find_psb;

/// Which code reads the common packets. All give the same [`PsbPeriod`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Scalar,
    Avx2(avx2::Available),
    Avx512(avx512::Available),
}

impl Engine {
    /// The vector engines that this processor can run, the fastest first.
    pub fn vectors() -> impl Iterator<Item = Engine> {
        let avx512 = avx512::Available::detect().map(Engine::Avx512);
        avx512.into_iter().chain(avx2::Available::detect().map(Engine::Avx2))
    }

    /// The fastest on this processor. `PTSCOPE_NO_AVX512` lets a server measure what a client processor would run.
    pub fn best() -> Engine {
        static BEST: LazyLock<Option<Engine>> = LazyLock::new(|| {
            Engine::vectors().find(|engine| match engine {
                Engine::Avx512(_) => std::env::var_os("PTSCOPE_NO_AVX512").is_none(),
                _ => avx2::is_fast(),
            })
        });
        BEST.unwrap_or(Engine::Scalar)
    }

    /// Runs `work` in a function that is compiled for AVX2, if the engine has that. Only what is inlined gets them.
    #[inline]
    pub fn with_features<T>(self, work: impl FnOnce() -> T) -> T {
        match self {
            Engine::Scalar => work(),
            Engine::Avx2(avx2) | Engine::Avx512(avx512::Available(avx2)) => avx2.run(work),
        }
    }
}

/// A vector engine, with the room that it works in.
#[derive(Clone, Debug)]
enum Vector {
    Avx2(avx2::Available, Box<avx2::Batch>),
    Avx512(avx512::Available, Box<avx512::Batch>),
}

impl Vector {
    fn of(engine: Engine) -> Option<Vector> {
        match engine {
            Engine::Scalar => None,
            Engine::Avx2(avx2) => Some(Vector::Avx2(avx2, Box::default())),
            Engine::Avx512(avx512) => Some(Vector::Avx512(avx512, Box::default())),
        }
    }

    fn scan(&mut self, bytes: &[u8], last_ip: &mut u64, clock: &mut Clock, out: &mut PsbPeriod) -> usize {
        match self {
            Vector::Avx2(avx2, batch) => avx2.scan(bytes, batch, last_ip, clock, out),
            Vector::Avx512(avx512, batch) => avx512.scan(bytes, batch, last_ip, clock, out),
        }
    }
}

/// What must be known of the processor and its set-up in order to read its packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dialect {
    pub errata: Errata,
    /// The trace unit was told to leave out branches, so there is no flow to follow.
    pub lacks_branches: bool,
    /// Guests keep two page tables for each process, side by side, as Linux does.
    pub guests_pair_page_tables: bool,
}

/// Reads a trace one PSB period at a time. The bytes may start at any packet.
#[derive(Clone, Debug)]
pub struct Scanner {
    engine: Engine,
    dialect: Dialect,
    offset: usize,
    /// Where to report [`TraceEvent::Cut`].
    cut: Option<usize>,
    /// The offset of the next OVF, on a processor with erratum SKD007. The vector scanner stops there, because only
    /// the scalar parser can tell a CYC that an OVF has cut short.
    next_overflow: usize,
    parser: Parser,
    clock: Clock,
    last_ip: u64,
    /// The mode and the guest of the last address that was given.
    position: Position,
    machine: Machine,
    pending: Pending,
    vector: Option<Vector>,
}

impl Scanner {
    pub fn new(engine: Engine, dialect: Dialect, clock: Clock, cut: Option<usize>) -> Scanner {
        Scanner {
            engine,
            dialect,
            offset: 0,
            cut,
            next_overflow: if dialect.errata.skd007 { 0 } else { usize::MAX },
            parser: Parser::new(dialect.errata),
            clock,
            last_ip: 0,
            position: Position::default(),
            machine: Machine::default(),
            pending: Pending::FirstAddress,
            vector: Vector::of(engine),
        }
    }

    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// Makes it ready for the bytes that follow those it has scanned. Returns how many of those it has used.
    pub fn rewind(&mut self) -> usize {
        self.next_overflow = if self.dialect.errata.skd007 { 0 } else { usize::MAX };
        std::mem::take(&mut self.offset)
    }

    /// The clock as it stands at the end of `bytes`.
    pub fn clock_after(mut self, bytes: &[u8]) -> Clock {
        let mut period = PsbPeriod::default();
        while self.scan(bytes, &mut period) {}
        self.clock
    }

    /// Replaces `out` with the next period of `bytes`, which must be the same at every call. False for the last.
    pub fn scan(&mut self, bytes: &[u8], out: &mut PsbPeriod) -> bool {
        out.clear(self.clock.now());
        loop {
            let part = &bytes[..self.cut.map_or(bytes.len(), |cut| cut.clamp(self.offset, bytes.len()))];
            if self.is_plain()
                && let Some(vector) = &mut self.vector
            {
                // Until there has been a CYC, the vector scanner leaves those alone anyway.
                let has_cycles = self.clock.now().cycles != 0;
                if has_cycles && self.next_overflow <= self.offset {
                    self.next_overflow =
                        memmem::find(&bytes[self.offset..], &OVF).map_or(usize::MAX, |at| self.offset + at);
                }
                let end = if has_cycles { part.len().min(self.next_overflow) } else { part.len() };
                let before_overflow = &part[self.offset..end];
                self.offset += vector.scan(before_overflow, &mut self.last_ip, &mut self.clock, out);
            }
            let event = match self.parser.parse(&part[self.offset..]) {
                Ok((packet, length)) => {
                    self.offset += length;
                    self.apply(packet, bytes, out)
                }
                Err(BadPacket::Incomplete) if self.cut.take().is_some() => Some(TraceEvent::Cut),
                Err(BadPacket::Incomplete) => Some(TraceEvent::End),
                Err(BadPacket::Invalid) => Some(TraceEvent::Corrupt),
            };
            let Some(event) = event else { continue };
            out.push_event(event, self.clock.now());
            match event {
                TraceEvent::Sync(_) | TraceEvent::End => {
                    self.engine.with_features(
                        #[inline(always)]
                        || out.index_times(),
                    );
                    return event != TraceEvent::End;
                }
                TraceEvent::Corrupt => {
                    self.offset += find_psb(&bytes[self.offset..]).unwrap_or(bytes.len() - self.offset);
                    self.pending = Pending::FirstAddress;
                }
                _ => {}
            }
        }
    }

    /// Whether the next TNT or TIP packet means only itself, as the vector scanner assumes.
    fn is_plain(&self) -> bool {
        self.pending == Pending::Nothing
            && !self.has_new_mode_or_guest()
            && !self.parser.in_block()
            && !self.dialect.lacks_branches
    }
}
