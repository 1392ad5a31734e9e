//! Keeps the statically linked glibc from depending on anything of the host but its kernel.
//!
//! A static glibc can still load the host's shared libraries, and crashes if they are of another
//! version. It does so for name services, character sets and internationalised host names. We look
//! up nothing but hosts, never set a locale, and pass only ASCII names, which leaves host look-ups.

use std::ffi::{c_char, c_int, c_void};

use nix::errno::Errno;

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    /// Built in only from glibc 2.34 on. If linking fails here, build with a newer one.
    fn _nss_dns_gethostbyname4_r();
}

/// Makes glibc resolve host names by `/etc/hosts` and DNS alone, whatever `/etc/nsswitch.conf`
/// says, so that it loads no library of the host.
pub fn use_built_in_resolver() {
    std::hint::black_box(_nss_dns_gethostbyname4_r as unsafe extern "C" fn());

    // SAFETY: both strings are static and end in a NUL. No crate wraps this call.
    let status = unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    assert_eq!(
        status, 0,
        "glibc fails this call only when it is out of memory"
    );
}

/// Takes the place of glibc's own wrapper, so that threads and processes start by plain `clone`.
///
/// glibc falls back only if `clone3` answers ENOSYS, but a seccomp filter that is older than that
/// call answers EPERM, as those of systemd 239 and of Docker before 20.10.10 do.
// SAFETY: the name replaces one function, with the same signature and way of reporting errors.
#[unsafe(no_mangle)]
extern "C" fn __clone3(
    _arguments: *mut c_void,
    _size: usize,
    _start: *mut c_void,
    _data: *mut c_void,
) -> c_int {
    Errno::ENOSYS.set();
    -1
}
