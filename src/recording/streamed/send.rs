//! The guest's end.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustc_hash::FxHashSet;

use super::{Frame, MAGIC};
use crate::recording::copier::copy_code;
use crate::recording::format::KERNEL_DIR;
use crate::recording::ptscope_record::PtscopeRecord;
use crate::recording::{kcore, runtime_code};
use crate::stream::{BuildId, Record, Setup, Sideband, SidebandKind, wire};

const DATA_SIZE: usize = 1 << 20;

pub struct StreamWriter<W: Write> {
    out: BufWriter<W>,
    /// The ids of the code that has been sent.
    files: FxHashSet<BuildId>,
    supplements: FxHashSet<BuildId>,
    runtime_code: FxHashSet<BuildId>,
}

impl<W: Write> StreamWriter<W> {
    pub fn new(out: W, setup: &Setup) -> io::Result<StreamWriter<W>> {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        out.write_all(MAGIC)?;
        let clock = setup.conversion.map(|conversion| conversion.parts()).unwrap_or_default();
        put(&mut out, Frame::Clock, clock.map(u64::to_le_bytes).as_flattened())?;
        let [files, supplements, runtime_code] = Default::default();
        Ok(StreamWriter { out, files, supplements, runtime_code })
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let (out, mut bytes) = (&mut self.out, Vec::new());
        if let Some(own) = PtscopeRecord::of(record) {
            own.encode(&mut bytes);
            return put(out, Frame::Own, &bytes);
        }
        match record {
            Record::Sideband(sideband @ Sideband { kind, .. }) => {
                if let SidebandKind::Map(map) = kind
                    && let Some(code) = map.code.as_ref().ok().filter(|code| self.files.insert(code.id))
                {
                    copy_code(code, &mut self.supplements, |file, path| put_file(out, file, path))?;
                }
                wire::encode(sideband, 0, &mut bytes);
                put(out, Frame::Sideband, &bytes)
            }
            Record::Kernel(_, copy) => {
                for (name, parts) in kcore::files(copy)? {
                    put(out, Frame::File, Path::new(KERNEL_DIR).join(name).as_os_str().as_bytes())?;
                    parts
                        .iter()
                        .flat_map(|part| part.chunks(DATA_SIZE))
                        .try_for_each(|data| put(out, Frame::Data, data))?;
                }
                put(out, Frame::Kernel, &[])
            }
            Record::RuntimeCode(code) => {
                put(out, Frame::RuntimeCode, &runtime_code::encode(code, &mut self.runtime_code))
            }
            Record::Round => put(out, Frame::Round, &[]).and_then(|()| out.flush()),
            _ => Ok(()),
        }
    }
}

fn put(out: &mut impl Write, frame: Frame, bytes: &[u8]) -> io::Result<()> {
    let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
    [&[frame as u8], &length.to_le_bytes()[..], bytes].into_iter().try_for_each(|part| out.write_all(part))
}

/// A file that cannot be read to its end arrives damaged, and its code becomes a gap.
fn put_file(out: &mut impl Write, file: &File, path: &Path) -> io::Result<u64> {
    put(out, Frame::File, path.as_os_str().as_bytes())?;
    let (mut buffer, mut offset) = (vec![0; DATA_SIZE], 0);
    while let Ok(length @ 1..) = file.read_at(&mut buffer, offset) {
        put(out, Frame::Data, &buffer[..length])?;
        offset += length as u64;
    }
    Ok(offset)
}
