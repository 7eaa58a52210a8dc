//! Reads from the bytes of an AUX record for which time they prove that tracing was on.

use crate::pt::clock::{Clock, Conversion, whole_tsc};
use crate::pt::config::Term;
use crate::pt::sync::{PsbPlus, first_tsc, last_timestamp};
use crate::stream::Setup;
use crate::units::{Nanos, Tsc};

#[derive(Clone, Copy, Debug)]
pub struct Timestamps {
    conversion: Conversion,
    /// The clock and the time between two MTC packets. Without those, a trace can be silent for any time.
    mtc: Option<(Clock, Nanos)>,
}

impl Timestamps {
    /// `None` if the trace has none on perf's clock.
    pub fn of(setup: &Setup) -> Option<Timestamps> {
        let conversion = setup.clock()?;
        let clock = Clock::new(setup.rates, setup.config.get(Term::MTC_PERIOD) as u32, None);
        Some(Timestamps { conversion, mtc: setup.mtc_period().map(|period| (clock, conversion.span(period))) })
    }

    pub fn first(self, bytes: &[u8], reference: Option<Tsc>) -> Option<Nanos> {
        self.conversion.nanos(whole_tsc(first_tsc(bytes)?, reference))
    }

    /// When the MTC packet after the last was due, if the trace has those and that was before `limit`.
    pub fn end_before(self, limit: Nanos, bytes: &[u8], reference: Option<Tsc>) -> Option<Nanos> {
        let (clock, period) = self.mtc?;
        let last_psb = PsbPlus::backwards(bytes).next();
        // A busy ring's last PSB+ is late enough, which saves reading the packets after it.
        if last_psb.and_then(|psb| self.conversion.nanos(whole_tsc(psb.tsc?, reference))) >= Some(limit) {
            return None;
        }
        let last = last_timestamp(&bytes[last_psb.map_or(0, |psb| psb.start)..], clock.with_reference(reference));
        Some(self.conversion.nanos(last)? + period).filter(|&end| end < limit)
    }
}
