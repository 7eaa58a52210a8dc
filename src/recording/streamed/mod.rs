//! A guest's side-band as one stream of bytes, for a pipe or a serial port. Code comes before the records that need it.
//!
//! After [`MAGIC`] come frames: a [`Frame`] in one byte, a length in four, and so many bytes.

mod receive;
mod send;

pub use receive::StreamReader;
pub use send::StreamWriter;

const MAGIC: &[u8] = b"ptscope guest 1\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Frame {
    /// The three parts of the guest's [`Conversion`](crate::pt::clock::Conversion). It is the first.
    Clock,
    /// The path of a file in a recording. It begins that file.
    File,
    /// The next bytes of that file.
    Data,
    /// The files of the kernel's copy have all come.
    Kernel,
    /// An entry of `late-code`.
    RuntimeCode,
    /// One of the kernel's records.
    Sideband,
    /// One of our own.
    Own,
    Round,
}

impl Frame {
    fn of(byte: u8) -> Option<Frame> {
        use Frame::*;
        [Clock, File, Data, Kernel, RuntimeCode, Sideband, Own, Round].into_iter().find(|&frame| frame as u8 == byte)
    }
}
