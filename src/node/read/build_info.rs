//! Finds the release of a plugin in its bytes, without running it.
//!
//! Go copies the linker's flags into each program that it builds, and releases set their version
//! with such a flag. The builds of Debian and conda-forge have none, nor have those of Go before
//! 1.18.

use std::io::{self, Read};
use std::path::Path;

use memchr::memmem;

use crate::cni::Version;
use crate::sys::{CHUNK, file};

/// The flags that set the version: that of the reference plugins, and that of flannel's.
const MARKERS: [&str; 2] = ["BuildVersion=", "main.Version="];
/// The most bytes that a marker and its version take.
const MAX_LENGTH: usize = 80;
/// The most bytes of one file that are searched. The largest plugins have under 100 MiB.
const MAX_SEARCHED: u64 = 256 << 20;

/// Returns the release that the program at the real path `real` was built as, if it says so.
pub fn read_release(real: &Path) -> io::Result<Option<Version>> {
    let mut program = file::open_regular(real)?.take(MAX_SEARCHED);
    let mut window = Vec::new();
    loop {
        let read = (&mut program).take(CHUNK as u64).read_to_end(&mut window)?;
        // A marker near the end of the window is left for the next one, which has all its version.
        let searched = match read {
            0 => window.len(),
            _ => window.len().saturating_sub(MAX_LENGTH),
        };
        let release = find_release(&window, searched);
        if release.is_some() || read == 0 {
            return Ok(release);
        }
        window.drain(..searched);
    }
}

/// Returns the version behind a marker that starts within the first `searched` bytes.
fn find_release(bytes: &[u8], searched: usize) -> Option<Version> {
    let is_in_tag = |byte: &&u8| byte.is_ascii_alphanumeric() || b".-+_".contains(byte);
    MARKERS.iter().find_map(|marker| {
        let mut starts = memmem::find_iter(bytes, marker).take_while(|start| *start < searched);
        starts.find_map(|start| {
            let rest = bytes[start..].iter().take(MAX_LENGTH).skip(marker.len());
            let tag = String::from_iter(rest.take_while(is_in_tag).map(|byte| char::from(*byte)));
            tag.parse().ok()
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_is_found_wherever_a_chunk_ends() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let flags = b"BuildVersion=%s\0-X pkg/utils/buildversion.BuildVersion=v1.6.12";
        for padding in (CHUNK - 2 * MAX_LENGTH..CHUNK + 2).chain([0]) {
            for end in [&b""[..], b"\" -w"] {
                std::fs::write(&file, [&vec![0; padding], &flags[..], end].concat()).unwrap();
                let release = read_release(file.path()).unwrap();
                assert_eq!(release.unwrap().to_string(), "v1.6.12", "after {padding}");
            }
        }
    }
}
