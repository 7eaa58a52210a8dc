//! Little-endian fields, read from untrusted bytes or appended to a buffer.

use crate::units::{Pid, Thread, Tid};

/// Reads fields in order. Each gives `None` if the bytes run out.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn thread(&mut self) -> Option<Thread> {
        Some(Thread { pid: Pid(self.u32()?), tid: Tid(self.u32()?) })
    }

    /// What is left, up to the first NUL.
    pub fn text(self) -> &'a [u8] {
        &self.0[..memchr::memchr(0, self.0).unwrap_or(self.0.len())]
    }
}

/// Appends fields.
pub trait Put {
    fn put(&mut self, bytes: &[u8]) -> &mut Self;

    fn u16(&mut self, value: u16) -> &mut Self {
        self.put(&value.to_le_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.put(&value.to_le_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.put(&value.to_le_bytes())
    }

    fn thread(&mut self, thread: Thread) -> &mut Self {
        self.u32(thread.pid.0).u32(thread.tid.0)
    }

    /// `text` and at least one NUL, to a multiple of eight bytes.
    fn text(&mut self, text: &[u8]) -> &mut Self {
        self.put(text).put(&[0; 8][text.len() % 8..])
    }
}

impl Put for Vec<u8> {
    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }
}
