//! Gives gdb the recording's own copies of the program and its libraries, and tells it where they were loaded.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::memory::LoadedFile;
use crate::code::{Headers, path_by_build_id};
use crate::stream::CodeFile;
use crate::stream::bytes::Fields;

pub struct Files {
    pub program: PathBuf,
    /// As `qXfer:libraries-svr4` gives it.
    pub libraries: String,
    /// From this, gdb finds where a position-independent program is.
    pub auxv: Vec<u8>,
}

/// A name from the traced side must neither leave the directory, nor be markup in the list of libraries.
fn plain_name(path: &[u8]) -> String {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default().iter().take(200);
    let name: String = name
        .map(|&byte| if byte.is_ascii_alphanumeric() || b".+-".contains(&byte) { byte.into() } else { '_' })
        .collect();
    if name.bytes().all(|byte| byte == b'.') { "code".into() } else { name }
}

fn copy(mut from: &File, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    from.rewind()?;
    io::copy(&mut from, &mut File::create(to)?).map(drop)
}

/// Returns the path of the copy. Its debug file goes where gdb looks by default, or else where it looks by build-id.
fn export(loaded: &LoadedFile, folder: &Path, directory: &Path) -> io::Result<PathBuf> {
    let path = folder.join(plain_name(loaded.object.path.as_os_str().as_encoded_bytes()));
    copy(&loaded.file, &path)?;
    let (Some(files), Some(headers)) = (loaded.object.files(), Headers::read(&loaded.file)) else { return Ok(path) };
    let copy_to = |file: &CodeFile, to: PathBuf| file.open().map_or(Ok(()), |file| copy(&file, &to));
    let by_link = headers
        .content(&loaded.file, ".gnu_debuglink")
        .map(|link| folder.join(".debug").join(plain_name(Fields(&link).text())));
    if let Some((debug, to)) =
        files.debug.as_ref().zip(by_link.or(headers.build_id.map(|id| directory.join(path_by_build_id(id)))))
    {
        copy_to(debug, to)?;
    }
    if let Some((id, supplement)) = &files.supplement {
        copy_to(supplement, directory.join(path_by_build_id(*id)))?;
    }
    Ok(path)
}

impl Files {
    /// The program comes first in `loaded`.
    pub fn export(loaded: &[LoadedFile], directory: &Path) -> Result<Files> {
        let paths =
            loaded.iter().enumerate().map(|(index, file)| export(file, &directory.join(index.to_string()), directory));
        let paths: Vec<PathBuf> = paths.collect::<io::Result<_>>().with_context(|| {
            format!("cannot copy the recording's code to {}; make room there, or set TMPDIR", directory.display())
        })?;

        let mut libraries = r#"<library-list-svr4 version="1.0">"#.to_owned();
        for (index, (file, path)) in loaded.iter().zip(&paths).enumerate().skip(1) {
            let (name, bias, dynamic) = (path.display(), file.bias, file.dynamic.unwrap_or_default().0);
            // `lm` is the address of the loader's own entry, which gdb uses only to tell libraries apart.
            write!(
                libraries,
                r#"<library name="{name}" lm="{index:#x}" l_addr="{bias:#x}" l_ld="{dynamic:#x}" lmid="0x0"/>"#
            )?;
        }
        libraries += "</library-list-svr4>";

        let LoadedFile { entry, headers: (address, count), .. } = loaded[0];
        let is_loader =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"));
        let loader = paths.iter().skip(1).position(is_loader).map_or(0, |index| loaded[index + 1].bias);
        let auxv = [
            [libc::AT_PHDR, address.0],
            [libc::AT_PHENT, size_of::<libc::Elf64_Phdr>() as u64],
            [libc::AT_PHNUM, count as u64],
            [libc::AT_BASE, loader],
            [libc::AT_ENTRY, entry.0],
            [libc::AT_NULL, 0],
        ];
        Ok(Files {
            program: paths[0].clone(),
            libraries,
            auxv: auxv.into_iter().flatten().flat_map(u64::to_le_bytes).collect(),
        })
    }
}
