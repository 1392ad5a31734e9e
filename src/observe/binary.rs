//! Whether a file can be a plugin here, judged from its headers without running it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::model::arch::{Arch, ELF_MAGIC, is_program};
use crate::sys::file;

/// Why a file cannot run. Each completes the sentence "it ...".
#[derive(Clone, Debug, PartialEq)]
pub enum Defect {
    Empty,
    Truncated,
    NotAProgram,
    /// Its architecture, if it is one that upstream builds for.
    Foreign(Option<Arch>),
}

impl std::fmt::Display for Defect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Empty => f.write_str("is empty"),
            Self::Truncated => {
                f.write_str("is truncated: its headers describe more bytes than it has")
            }
            Self::NotAProgram => f.write_str("is neither an ELF binary nor a #! script"),
            Self::Foreign(Some(arch)) => {
                write!(
                    f,
                    "is built for {arch}, but this node's architecture is {}",
                    Arch::HOST
                )
            }
            Self::Foreign(None) => write!(
                f,
                "is built for another architecture than this node's {}",
                Arch::HOST
            ),
        }
    }
}

/// What the headers of a program tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Make {
    Script,
    Static,
    /// It needs the libraries of a host.
    Dynamic,
}

pub fn defect(path: &Path) -> io::Result<Option<Defect>> {
    Ok(inspect(path)?.err())
}

pub fn inspect(path: &Path) -> io::Result<Result<Make, Defect>> {
    let file = file::open_regular(path)?;
    let size = file.metadata()?.len();
    let mut header = [0; 64];
    let start = &mut header[..size.min(64) as usize];
    file.read_exact_at(start, 0)?;
    Ok(match &*start {
        [] => Err(Defect::Empty),
        start if !is_program(start) => Err(Defect::NotAProgram),
        start if start.starts_with(ELF_MAGIC) && size < 52 => Err(Defect::Truncated),
        start if start.starts_with(ELF_MAGIC) => return inspect_elf(&file, size, &header),
        _ => Ok(Make::Script),
    })
}

fn inspect_elf(file: &File, size: u64, header: &[u8; 64]) -> io::Result<Result<Make, Defect>> {
    let (is_64_bit, is_little_endian) = (header[4] == 2, header[5] == 1);
    let number = |bytes: &[u8], offset: usize, width: usize| {
        let digits = bytes[offset..offset + width].iter();
        let push = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        if is_little_endian {
            digits.rev().fold(0, push)
        } else {
            digits.fold(0, push)
        }
    };
    let arch = Arch::of_elf(number(header, 18, 2), is_64_bit, is_little_endian);
    if arch != Some(Arch::HOST) {
        return Ok(Err(Defect::Foreign(arch)));
    }
    // After the entry point come the offsets of the segment and section tables, the flags, the
    // header's size, and then the entry size and entry count of each table.
    let word = if is_64_bit { 8 } else { 4 };
    let table = |index: usize| {
        let sizes = 30 + 3 * word + 4 * index;
        (
            number(header, 24 + word * (1 + index), word),
            number(header, sizes, 2),
            number(header, sizes + 2, 2),
        )
    };
    if [table(0), table(1)]
        .iter()
        .any(|(start, step, count)| start.saturating_add(step * count) > size)
    {
        return Ok(Err(Defect::Truncated));
    }
    let (start, step, count) = table(0);
    let mut make = Make::Static;
    let mut segment = vec![0; 5 * word];
    for offset in (0..count).map(|index| start + index * step) {
        let is_cut = offset + segment.len() as u64 > size || {
            file.read_exact_at(&mut segment, offset)?;
            number(&segment, word, word).saturating_add(number(&segment, 4 * word, word)) > size
        };
        if is_cut {
            return Ok(Err(Defect::Truncated));
        }
        if number(&segment, 0, 4) == u64::from(nix::libc::PT_INTERP) {
            make = Make::Dynamic;
        }
    }
    Ok(Ok(make))
}
