//! How finely a trace is handed on. That bounds how much of what it decodes into is in memory at once.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grain {
    /// A piece ends at the first PSB after so many bytes.
    pub piece_bytes: usize,
    /// How much of a file is handed out before quiet rings are brought up to date. The merger holds its results.
    pub settle_bytes: usize,
}

impl Grain {
    /// Larger pieces would mean less merging; these keep a worker's input and its contexts in its cache.
    pub const COARSE: Grain = Grain { piece_bytes: 512 << 10, settle_bytes: 8 << 20 };
    /// For a log of every call, which can be a hundred times the size of its trace.
    pub const FINE: Grain = Grain { piece_bytes: 64 << 10, settle_bytes: 512 << 10 };
}
