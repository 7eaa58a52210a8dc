//! Gathers the hot loop's calls, returns and tail calls for the sink.

use super::sites::{Path, StepSites};
use crate::flow::functions::MetFunctions;
use crate::flow::sink::{Sink, Transfer};
use crate::pt::scan::PsbPeriod;

const CAPACITY: usize = 512;

#[derive(Debug)]
pub(super) struct Batch {
    /// The first `length` are in use.
    pub transfers: Box<[Transfer; CAPACITY]>,
    /// Where lines are followed, one for each transfer. Any step with sites is then kept among the transfers.
    pub paths: Box<[Path; CAPACITY]>,
    pub length: usize,
    /// Since the last transfer that the sink has got.
    pub instructions: u64,
}

impl Default for Batch {
    fn default() -> Batch {
        let (transfers, paths) = (Box::new([Transfer::default(); CAPACITY]), Box::new([Path::default(); CAPACITY]));
        Batch { transfers, paths, length: 0, instructions: 0 }
    }
}

impl Batch {
    #[inline]
    pub fn room(&self) -> usize {
        CAPACITY - self.length
    }

    /// The transfers since the last call.
    #[inline]
    pub fn take_transfers(&mut self) -> &[Transfer] {
        let transfers = &self.transfers[..std::mem::take(&mut self.length)];
        self.instructions -= transfers.last().map_or(0, |transfer| transfer.instructions);
        transfers
    }

    /// Stands for [`Batch::take_transfers`] where lines are followed. The sink gets each step with sites by
    /// itself, and the transfers between them together.
    #[inline(always)]
    pub fn tell_sites(
        &mut self,
        sites: &StepSites,
        period: &PsbPeriod,
        functions: &MetFunctions,
        sink: &mut impl Sink,
    ) {
        let length = self.take_transfers().len();
        let (mut next, mut told) = (0, 0);
        while next < length {
            let plain = self.paths[next..length].iter().take_while(|path| path.is_empty()).count();
            if plain == 0 {
                let Transfer { instructions, ordinal, tag } = self.transfers[next];
                sink.retire_step(sites.step(self.paths[next], ordinal), period);
                if tag.is_transfer() {
                    tag.tell(functions, sink);
                }
                (next, told) = (next + 1, instructions);
            } else {
                let transfers = &mut self.transfers[next..][..plain];
                transfers.iter_mut().for_each(|transfer| transfer.instructions -= told);
                sink.transfers(transfers, period, functions);
                (next, told) = (next + plain, told + transfers[plain - 1].instructions);
            }
        }
    }

    /// The instructions after those transfers.
    #[inline]
    pub fn take_rest(&mut self) -> u64 {
        std::mem::take(&mut self.instructions)
    }
}
