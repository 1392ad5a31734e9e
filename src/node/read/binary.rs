//! Tells from a file's headers, without running it, whether it can be a plugin on this node.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::elf::{FileHeader32, FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, Pod, pod};

use crate::node::program::{ProgramDefect, ProgramKind};
use crate::sys::{Arch, ELF_MAGIC, file, is_program};

/// Returns why the file at `path` cannot run here, or `None` if its headers show no defect.
pub fn program_defect(path: &Path) -> io::Result<Option<ProgramDefect>> {
    Ok(read_program_header(path)?.err())
}

/// Reads a file's headers, and returns what kind of program it is. The inner error is a defect of
/// the file, and the outer error is a failure to read it.
pub fn read_program_header(path: &Path) -> io::Result<Result<ProgramKind, ProgramDefect>> {
    let file = file::open_regular(path)?;
    let size = file.metadata()?.len();
    let mut header = [0; size_of::<Header64>()];
    let length = size.min(header.len() as u64) as usize;
    file.read_exact_at(&mut header[..length], 0)?;

    if size == 0 {
        return Ok(Err(ProgramDefect::Empty));
    }
    if !is_program(&header) {
        return Ok(Err(ProgramDefect::NotAProgram));
    }
    if !header.starts_with(ELF_MAGIC) {
        return Ok(Ok(ProgramKind::Script));
    }
    if length < size_of::<Header32>() {
        return Ok(Err(ProgramDefect::Truncated));
    }
    inspect_elf(&file, size, &header)
}

type Header32 = FileHeader32<Endianness>;
type Header64 = FileHeader64<Endianness>;

/// Checks that an ELF binary is built for this node and is complete, and returns how it is linked.
/// `header` holds the first bytes of the file.
fn inspect_elf(
    file: &File,
    size: u64,
    header: &[u8],
) -> io::Result<Result<ProgramKind, ProgramDefect>> {
    // The class, the byte order and the machine lie at the same place in both kinds of header.
    let common: &Header32 = structure_at_start(header)?;
    let (is_64_bit, is_little_endian) = (common.is_class_64(), common.is_little_endian());
    let endian = if is_little_endian {
        Endianness::Little
    } else {
        Endianness::Big
    };
    let machine = common.e_machine(endian).0.into();

    let arch = Arch::of_elf(machine, is_64_bit, is_little_endian);
    if arch != Some(Arch::HOST) {
        return Ok(Err(ProgramDefect::WrongArch(arch)));
    }

    if is_64_bit {
        inspect_tables::<Header64>(file, size, structure_at_start(header)?, endian)
    } else {
        inspect_tables::<Header32>(file, size, structure_at_start(header)?, endian)
    }
}

/// Checks that an ELF binary is not truncated, and returns how it is linked. A binary is complete
/// if the file holds the table of segments, the table of sections, and every segment.
fn inspect_tables<Header: FileHeader>(
    file: &File,
    size: u64,
    header: &Header,
    endian: Header::Endian,
) -> io::Result<Result<ProgramKind, ProgramDefect>> {
    let is_in_file = |offset: u64, length: u64| offset.saturating_add(length) <= size;
    let segments = HeaderTable {
        offset: header.e_phoff(endian).into(),
        entry_size: header.e_phentsize(endian).into(),
        count: header.e_phnum(endian).into(),
    };
    let sections = HeaderTable {
        offset: header.e_shoff(endian).into(),
        entry_size: header.e_shentsize(endian).into(),
        count: header.e_shnum(endian).into(),
    };
    for table in [&segments, &sections] {
        if !is_in_file(table.offset, table.entry_size * table.count) {
            return Ok(Err(ProgramDefect::Truncated));
        }
    }

    // One entry is read at a time, so no number in the file decides how much memory we take.
    let mut entry = vec![0; size_of::<Header::ProgramHeader>()];
    let mut kind = ProgramKind::Static;
    for index in 0..segments.count {
        let entry_offset = segments.offset + index * segments.entry_size;
        if !is_in_file(entry_offset, entry.len() as u64) {
            return Ok(Err(ProgramDefect::Truncated));
        }
        file.read_exact_at(&mut entry, entry_offset)?;

        let segment: &Header::ProgramHeader = structure_at_start(&entry)?;
        let (offset, length) = segment.file_range(endian);
        if !is_in_file(offset, length) {
            return Ok(Err(ProgramDefect::Truncated));
        }
        // This segment names the dynamic loader.
        if segment.p_type(endian) == PT_INTERP {
            kind = ProgramKind::Dynamic;
        }
    }
    Ok(Ok(kind))
}

/// Where the headers of the segments, or of the sections, lie in the file.
struct HeaderTable {
    offset: u64,
    entry_size: u64,
    count: u64,
}

/// Interprets the start of `bytes` as a `T`. Fails if there are too few bytes.
fn structure_at_start<T: Pod>(bytes: &[u8]) -> io::Result<&T> {
    let (structure, _rest) = pod::from_bytes(bytes).map_err(|()| io::ErrorKind::UnexpectedEof)?;
    Ok(structure)
}
