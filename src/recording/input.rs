//! A file that several passes can read at once, each at its own position.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub struct InputFile {
    pub file: Arc<File>,
    /// `None` for a pipe, which can be read only once.
    position: Option<u64>,
}

impl InputFile {
    pub fn new(file: Arc<File>) -> InputFile {
        InputFile { position: file.metadata().is_ok_and(|metadata| metadata.is_file()).then_some(0), file }
    }

    /// The file, unless it is a pipe.
    pub fn regular(&self) -> Option<Arc<File>> {
        self.position.map(|_| Arc::clone(&self.file))
    }
}

impl Read for InputFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(position) = &mut self.position else { return self.file.read(buffer) };
        self.file.read_at(buffer, *position).inspect(|&length| *position += length as u64)
    }
}

impl Seek for InputFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = self.position.and_then(|position| match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(distance) => position.checked_add_signed(distance),
            SeekFrom::End(_) => None,
        });
        Ok(*self.position.insert(position.ok_or(io::ErrorKind::NotSeekable)?))
    }
}
