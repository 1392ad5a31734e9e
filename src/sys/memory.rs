//! Gives back the memory that only the start and an install have needed.

/// Frees the heap's spare pages, and unmaps our code: TLS, inflating and the command line may never
/// run again. The kernel maps back from its cache what does run, and may reclaim the rest first.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub fn shed() {
    use nix::libc;

    unsafe extern "C" {
        /// The linker puts these around the read-only data and the code.
        static __executable_start: u8;
        static etext: u8;
    }
    const LARGEST_PAGE: usize = 64 << 10;

    let start = &raw const __executable_start;
    let length = ((&raw const etext).addr() - start.addr()) / LARGEST_PAGE * LARGEST_PAGE;
    // SAFETY: the range is mapped from our own file and is never written, so each page comes back
    // as it was. No safe wrapper exists for either call, and a failure of one only leaves the
    // memory in use.
    unsafe {
        libc::malloc_trim(0);
        libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED);
    }
}

/// Only the static binary knows its own layout.
#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn shed() {}
