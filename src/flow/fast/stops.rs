//! Counts why generated code stops, for `-v`.

#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    /// For the compiler.
    NewCode,
    NewTarget,
    /// For the sink: a full log, or a frame that is not plain.
    Transfer,
    /// For the walker.
    Event,
    Block,
    Return,
    Branch,
}

const CAUSES: [Cause; 7] =
    [Cause::NewCode, Cause::NewTarget, Cause::Transfer, Cause::Event, Cause::Block, Cause::Return, Cause::Branch];

#[derive(Debug, Default)]
pub(super) struct Stops([u64; CAUSES.len()]);

impl Stops {
    #[inline]
    pub fn count(&mut self, cause: Cause) {
        self.0[cause as usize] += 1;
    }

    /// Logs the counts since the last call.
    pub fn log(&mut self) {
        let counts = CAUSES.iter().zip(std::mem::take(&mut self.0));
        tracing::debug!("generated code stopped for {:?}", counts.collect::<Vec<_>>());
    }
}
