//! Real filesystems, in a mount namespace of the test's own thread. All of this needs root.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};

use super::sh;

/// Gives this thread a mount namespace of its own, so that only it and its children see its mounts.
pub fn isolate() {
    unshare(CloneFlags::CLONE_NEWNS).expect("this test needs root");
    sh("mount --make-rprivate /");
}

/// Does `work` on a thread in the network namespace at `path`.
pub fn in_network<T: Send>(path: &str, work: impl FnOnce() -> T + Send) -> T {
    let namespace = std::fs::File::open(path).unwrap();
    let inside = || {
        setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

/// A mounted filesystem, which is unmounted when this is dropped.
pub struct Mount(PathBuf);

impl Mount {
    /// Takes charge of what another program has mounted.
    pub fn made_at(at: &Path) -> Self {
        Self(at.into())
    }

    /// Mounts a filesystem. `source` is everything that `mount` takes before the mount point.
    pub fn new(source: &str, at: &Path) -> Self {
        isolate();
        sh(&format!(
            "mkdir -p {1}; mount {0} {1}",
            source,
            at.display()
        ));
        Self(at.into())
    }

    pub fn over_itself(at: &Path, options: &str) -> Self {
        Self::new(&format!("-o bind,{options} {}", at.display()), at)
    }

    /// Mounts a new ext4 image, with options under which a missing fsync shows after a power cut.
    pub fn ext4(image: &str, at: &Path) -> Self {
        sh(&format!(
            "truncate -s 8M {image}; mkfs.ext4 -qF -m 0 {image}"
        ));
        Self::again(image, at)
    }

    pub fn again(image: &str, at: &Path) -> Self {
        Self::new(&format!("-o loop,noauto_da_alloc,commit=600 {image}"), at)
    }

    /// Drops whatever has not reached the disk, and unmounts.
    pub fn cut_power(self) {
        const EXT4_IOC_SHUTDOWN: u64 = 0x8004_587D;
        const NO_LOG_FLUSH: u32 = 2;
        let dir = std::fs::File::open(&self.0).unwrap();
        // SAFETY: this ioctl reads one u32, and has no safe wrapper.
        assert_eq!(
            unsafe { nix::libc::ioctl(dir.as_raw_fd(), EXT4_IOC_SHUTDOWN as _, &NO_LOG_FLUSH) },
            0
        );
        // A child that another test is starting holds our descriptor for a moment.
        drop(dir);
        super::eventually("it unmounts", || {
            std::process::Command::new("umount")
                .arg(&self.0)
                .output()
                .unwrap()
                .status
                .success()
        });
        std::mem::forget(self);
    }

    /// Takes all the free space, and returns the file to delete for getting it back.
    pub fn fill(&self) -> PathBuf {
        let ballast = self.0.join("ballast");
        sh(&format!(
            "cat /dev/zero > {} 2>/dev/null || true",
            ballast.display()
        ));
        ballast
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = std::process::Command::new("umount")
            .arg("-l")
            .arg(&self.0)
            .output();
    }
}
