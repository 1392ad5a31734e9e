//! The operating system: durable writes, rooted paths, processes, threads and cgroups.

pub mod cgroup;
pub mod checkpoint;
pub mod clock;
pub mod durable;
pub mod file;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub mod glibc;
pub mod label;
pub mod log;
pub mod netlink;
pub mod parallel;
pub mod process;
pub mod root;
pub mod stamp;
