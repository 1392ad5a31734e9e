//! A scratch node with a mirror of its own, and runs of the binary on it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::statvfs::{FsFlags, statvfs};
use serde_json::Value;

use super::*;

pub const BINARY: &str = env!("CARGO_BIN_EXE_cni-installer");
pub const BIN: &str = "opt/cni/bin";
pub const CONF: &str = "etc/cni/net.d";
pub const STATE: &str = "var/lib/cni-installer";
pub const OURS: &str = "10-flannel.conflist";

pub struct Node {
    dir: tempfile::TempDir,
    pub root: PathBuf,
    pub mirror: PathBuf,
}

/// Returns the path of the binary that tests run, unless they need checkpoints. That is cargo's
/// own, unless `CNI_BINARY_UNDER_TEST` names another, such as the much faster static one.
pub fn binary_under_test() -> String {
    std::env::var("CNI_BINARY_UNDER_TEST").unwrap_or(BINARY.into())
}

/// Returns the flags that declare a release of the plugins.
pub fn release(version: &str) -> String {
    format!("--plugins-version {version} --flannel-version {FLANNEL}")
}

/// Writes a file in one step, as a careful program would.
pub fn put(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let (path, temp) = (path.as_ref(), path.as_ref().with_added_extension("part"));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&temp, content.as_ref()).unwrap();
    chmod(
        &temp,
        if content.as_ref().starts_with(b"#!") {
            0o755
        } else {
            0o644
        },
    );
    fs::rename(temp, path).unwrap();
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Returns the text of a file, and panics if it is not there.
#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let Some(text) = read_if_there(&path) else {
        panic!("there is no {}", path.as_ref().display())
    };
    text
}

#[track_caller]
pub fn read_if_there(path: impl AsRef<Path>) -> Option<String> {
    match fs::read(&path) {
        Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
        Err(error) => panic!("cannot read {}: {error}", path.as_ref().display()),
    }
}

/// Returns the sorted names in a directory, and panics if it is not there.
#[track_caller]
pub fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = match fs::read_dir(&dir) {
        Ok(entries) => entries,
        Err(error) => panic!("cannot list {}: {error}", dir.as_ref().display()),
    };
    let mut names: Vec<String> = entries
        .map(|entry| entry.unwrap().file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}

/// Returns every entry below `dir`, with its metadata.
pub fn walk(dir: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let entries = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    entries
        .flat_map(|(path, meta)| {
            [
                if meta.is_dir() {
                    walk(&path)
                } else {
                    Vec::new()
                },
                vec![(path, meta)],
            ]
            .concat()
        })
        .collect()
}

impl Node {
    pub fn new() -> Self {
        Self::inside(tempfile::tempdir().unwrap())
    }

    /// Creates a node on a tmpfs, where syncs cost nothing. If no tmpfs may hold programs, the node
    /// is on disk.
    pub fn in_memory() -> Self {
        match statvfs("/dev/shm") {
            Ok(mount)
                if !mount
                    .flags()
                    .intersects(FsFlags::ST_NOEXEC | FsFlags::ST_RDONLY) =>
            {
                Self::inside(tempfile::tempdir_in("/dev/shm").unwrap())
            }
            _ => Self::new(),
        }
    }

    fn inside(dir: tempfile::TempDir) -> Self {
        chmod(dir.path(), 0o755);
        let base = dir.path().canonicalize().unwrap();
        let node = Self {
            root: base.join("root"),
            mirror: base.join("mirror"),
            dir,
        };
        fs::create_dir(&node.root).unwrap();
        node.publish(&plugins_path(OLD, ARCH), &archive(OLD));
        node.publish(&plugins_path(NEW, ARCH), &archive(NEW));
        node.publish(&flannel_path(FLANNEL, ARCH), &flannel_archive());
        node
    }

    pub fn installed(version: &str) -> Self {
        let node = Self::new();
        node.install(version, "").ok();
        node
    }

    pub fn publish(&self, path: &str, bytes: &[u8]) {
        put(self.mirror.join(path), bytes);
        put(
            self.mirror.join(format!("{path}.sha256")),
            format!("{}  {}\n", sha256(bytes), path.rsplit('/').next().unwrap()),
        );
    }

    pub fn go_offline(&self) {
        fs::remove_dir_all(&self.mirror).unwrap();
    }

    /// Returns a scratch path outside the node's root.
    pub fn outside(&self, name: &str) -> String {
        self.dir.path().join(name).display().to_string()
    }

    /// Writes a file outside the node, and returns its path.
    pub fn input(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        put(self.outside(name), content);
        self.outside(name)
    }

    /// Returns the flags that install these bytes as the plugins archive, with no config.
    pub fn with_archive(&self, bytes: &[u8]) -> String {
        format!(
            "--no-conflist --plugins-archive {} --plugins-sha256 {}",
            self.input("plugins.tgz", bytes),
            sha256(bytes)
        )
    }

    pub fn with_config(&self, text: impl AsRef<[u8]>) -> String {
        format!("--conflist {}", self.input("cni-conf.json", text))
    }

    pub fn bin(&self, name: &str) -> PathBuf {
        self.root.join(BIN).join(name)
    }

    pub fn conf(&self, name: &str) -> PathBuf {
        self.root.join(CONF).join(name)
    }

    pub fn state(&self, name: &str) -> PathBuf {
        self.root.join(STATE).join(name)
    }

    /// Returns the path of the store's copy of a stand-in plugin.
    pub fn blob(&self, name: &str, version: &str) -> PathBuf {
        self.state("store").join(sha256(plugin(name, version)))
    }

    /// Runs `program`, which is to start the binary, confined to this node and its mirror.
    pub fn wrapped(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .current_dir(self.dir.path());
        command
            .env("CNI_INSTALLER_ROOT", &self.root)
            .env("CNI_INSTALLER_MIRROR", &self.mirror)
            .env("CNI_INSTALLER_CONFIG", "/dev/null");
        // Whatever a test gets wrong, no request leaves this machine.
        command.env("ALL_PROXY", "http://127.0.0.1:1");
        command
    }

    pub fn command(&self, args: &str) -> Command {
        self.command_of(&binary_under_test(), args)
    }

    /// Like `command`, but always runs cargo's binary, which obeys the variable `CHECKPOINT`.
    pub fn with_checkpoints(&self, args: &str) -> Command {
        self.command_of(BINARY, args)
    }

    pub fn command_of(&self, binary: &str, args: &str) -> Command {
        self.wrapped(binary, &args.split_whitespace().collect::<Vec<_>>())
    }

    /// Returns a command that runs cargo's binary after `prelude`, a shell command such as `ulimit`.
    pub fn command_after(&self, prelude: &str, args: &str) -> Command {
        self.wrapped("sh", &["-ec", &format!("{prelude}; exec {BINARY} {args}")])
    }

    pub fn run(&self, args: &str) -> Ran {
        self.run_with(&binary_under_test(), args)
    }

    pub fn run_with(&self, binary: &str, args: &str) -> Ran {
        Ran::of(self.command_of(binary, args).args(["--output", "json"]))
    }

    pub fn install(&self, version: &str, args: &str) -> Ran {
        self.run(&format!("install {} {args}", release(version)))
    }

    /// Describes each file in the bin and conf dirs: its content or link target, its mode and its
    /// owner.
    pub fn files(&self) -> BTreeMap<String, String> {
        let describe = |(path, meta): (PathBuf, fs::Metadata)| {
            let content = if meta.is_file() {
                sha256(fs::read(&path).unwrap())
            } else {
                format!("{:?}", fs::read_link(&path).ok())
            };
            (
                path.strip_prefix(&self.root).unwrap().display().to_string(),
                format!("{content} {:o} {}:{}", meta.mode(), meta.uid(), meta.gid()),
            )
        };
        [BIN, CONF]
            .iter()
            .flat_map(|dir| walk(&self.root.join(dir)))
            .filter(|(path, _)| !path.ends_with("lost+found"))
            .map(describe)
            .collect()
    }

    /// Returns a stamp for each file of the node. Any write changes the result, so a test can show
    /// that a run wrote nothing.
    pub fn stamps(&self) -> BTreeMap<PathBuf, (u64, i64, i64)> {
        walk(&self.root)
            .into_iter()
            .map(|(path, meta)| (path, (meta.ino(), meta.ctime(), meta.ctime_nsec())))
            .collect()
    }

    pub fn has(&self, version: &str) -> bool {
        plugin_names(version)
            .iter()
            .all(|name| read_if_there(self.bin(name)) == Some(plugin(name, version)))
    }

    /// Returns the plugin types in our conflist, which must be there and valid.
    #[track_caller]
    pub fn chain(&self) -> Vec<String> {
        self.chain_if_valid()
            .expect("our conflist is missing or invalid")
    }

    pub fn chain_if_valid(&self) -> Option<Vec<String>> {
        let config: Value = serde_json::from_str(&read_if_there(self.conf(OURS))?).ok()?;
        config["plugins"]
            .as_array()?
            .iter()
            .map(|plugin| plugin["type"].as_str().map(String::from))
            .collect()
    }

    /// Edits our conflist's plugins as a mesh would.
    pub fn edit_chain(&self, edit: impl FnOnce(&mut Vec<Value>)) {
        let mut config: Value = serde_json::from_str(&read(self.conf(OURS))).unwrap();
        edit(config["plugins"].as_array_mut().unwrap());
        put(self.conf(OURS), config.to_string());
    }

    /// Returns true if the originals hold a file with this content.
    pub fn has_saved(&self, content: &str) -> bool {
        walk(&self.state("originals"))
            .iter()
            .any(|(path, meta)| meta.is_file() && read_if_there(path).as_deref() == Some(content))
    }

    /// Returns the folder of each file in the state dir that has this content, relative to the
    /// state dir.
    pub fn copies_of(&self, content: &str) -> Vec<String> {
        let state = self.state("");
        let mut folders = Vec::new();
        for (path, meta) in walk(&state) {
            if meta.is_file() && read(&path) == content {
                let folder = path.parent().unwrap().strip_prefix(&state).unwrap();
                folders.push(folder.display().to_string());
            }
        }
        folders.sort();
        folders
    }

    pub fn debris(&self) -> Vec<PathBuf> {
        let is_debris = |path: &PathBuf| {
            path.file_name().unwrap().to_string_lossy().starts_with('.')
                || path.ends_with("intent.json")
        };
        walk(&self.root)
            .into_iter()
            .map(|(path, _)| path)
            .filter(is_debris)
            .collect()
    }

    /// Asserts that the command fails with this kind and text, and changes nothing.
    #[track_caller]
    pub fn refuses(&self, args: &str, kind: &str, text: &str) -> Ran {
        let before = (self.files(), read_if_there(self.state("record.json")));
        let ran = self.run(args).fails(kind).says(text);
        assert_eq!(
            (self.files(), read_if_there(self.state("record.json"))),
            before
        );
        assert_eq!(self.debris(), [] as [PathBuf; 0]);
        ran
    }
}

#[derive(Debug)]
pub struct Ran {
    /// The exit status, or `None` if a signal ended the run.
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub json: Value,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let (stdout, stderr) = (
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8_lossy(&output.stderr).into(),
        );
        let json = serde_json::from_str(&stdout).unwrap_or_default();
        interface::assert_listed(&json);
        Self {
            code: output.status.code(),
            signal: output.status.signal(),
            json,
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn was_killed(self, at: &str) -> Self {
        assert_eq!(
            self.signal,
            Some(nix::libc::SIGKILL),
            "not killed: {at}\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn fails(self, kind: &str) -> Self {
        assert_eq!(
            self.json["error"]["kind"], kind,
            "{}\n{}",
            self.stdout, self.stderr
        );
        self.exits(if kind == "settings" { 2 } else { 1 })
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text) || self.stdout.contains(text),
            "no {text:?} in {}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn changed(self, changed: bool) -> Self {
        assert_eq!(
            self.json["changed"], changed,
            "{}\n{}",
            self.stdout, self.stderr
        );
        self.ok()
    }

    #[track_caller]
    pub fn warns(self, kind: &str) -> Self {
        assert!(
            self.each("warnings", "kind").contains(&kind),
            "no {kind} warning in {}\n{}",
            self.stdout,
            self.stderr
        );
        self.ok()
    }

    /// Returns one field of each item of a list in the JSON result.
    pub fn each(&self, list: &str, field: &str) -> Vec<&str> {
        self.json[list]
            .as_array()
            .into_iter()
            .flatten()
            .map(|item| item[field].as_str().unwrap_or("null"))
            .collect()
    }

    /// Returns the position of a file in the run's list of actions.
    pub fn place_of(&self, name: &str) -> usize {
        self.each("actions", "path")
            .iter()
            .position(|path| path.ends_with(&format!("/{name}")))
            .expect(name)
    }
}
