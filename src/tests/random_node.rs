//! A node in a temporary directory, as under `--root`, with seeded neighbours and goals.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use fastrand::Rng;
use tempfile::TempDir;

use super::samples::{
    OURS, PLUGINS, RELEASES, all_plugins, conf, conflist, install, path_of, plugin,
};
use crate::cni::Layout;
use crate::install::Goal;
use crate::node::Node;
use crate::sys::{Digest, Root, parent};

const FURTHER: &str = "50-storage.conflist";
const CONFIGS: [&str; 6] = [
    "00-link.conflist",
    "05-old.conf",
    "07-rival.conflist",
    OURS,
    FURTHER,
    "90-theirs.conflist",
];
const READY: &str = "/run/ready";

const CONTAINERD: &str = "/etc/containerd/config.toml";
const CRIO: &str = "/etc/crio/crio.conf";
const RUNTIMES: [(&str, &str); 5] = [
    (CONTAINERD, "version = 2"),
    (
        CONTAINERD,
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.cni]\nmax_conf_num = 2",
    ),
    (CRIO, "[crio.network]"),
    (CRIO, "[crio.network]\ncni_default_network = 'net'"),
    (
        CRIO,
        "[crio.network]\nplugin_dirs = ['/usr/libexec/cni', '/opt/cni/bin']",
    ),
];

pub struct RandomNode {
    dir: TempDir,
    random: Rng,
    story: Vec<String>,
}

impl RandomNode {
    pub fn new(seed: u64) -> Self {
        let mut node = Self {
            dir: TempDir::new().unwrap(),
            random: Rng::with_seed(seed),
            story: vec![format!("seed {seed}")],
        };
        for _ in 0..node.random.usize(..3) {
            let (file, settings) = node.pick(&RUNTIMES);
            node.write(file, settings);
        }
        for _ in 0..3 {
            node.interfere();
        }
        node
    }

    /// All that has happened to it, for a test that fails.
    pub fn story(&self) -> String {
        self.story.join("\n")
    }

    /// Its store holds every plugin that a goal can declare, as after a download.
    pub fn node(&self) -> Node {
        let node = Node::new(&Layout {
            root: Root::new(self.dir.path()),
            bin_dir: None,
            conf_dir: None,
            state_dir: "/var/lib/cni-installer".into(),
        });
        for text in all_plugins() {
            let blob = node.state.store().path(Digest::of(text.as_bytes()));
            if !blob.exists() {
                fs::create_dir_all(parent(&blob)).unwrap();
                fs::write(blob, text).unwrap();
            }
        }
        node
    }

    pub fn goal(&mut self) -> Goal {
        let goal = match self.random.usize(..10) {
            0 => Goal::Repair,
            1 => Goal::Keep(None),
            2 => Goal::Rollback,
            3 => Goal::Uninstall,
            4 => Goal::Restore,
            _ => return self.declaration(),
        };
        self.story.push(format!("{goal:?}"));
        goal
    }

    fn declaration(&mut self) -> Goal {
        let (release, plugins) = (self.pick(&RELEASES), &PLUGINS[..self.random.usize(2..=4)]);
        let mut goal = install(release, plugins);
        goal.0.generation.uid = nix::unistd::geteuid().as_raw();
        self.story.push(format!("install {release} {plugins:?}"));

        if self.random.usize(..4) > 0 {
            let name = self.pick(&[OURS, OURS, "20-ours.conflist"]);
            let text = self.some_conflist("net", &["bridge"]);
            self.story.push(format!("  conflist {name} {text}"));
            goal = goal.conflist(name, &text);
            if self.sometimes("conflist-after") {
                goal = goal.conflist_after(READY);
            }
        }
        if self.sometimes("network") {
            goal = goal.network(FURTHER, &conflist("storage", "1.0.0", &["bridge"]));
        }
        if self.sometimes("prune") {
            goal = goal.prune();
        }
        if self.sometimes("exclusive") {
            goal = goal.exclusive();
        }
        if self.sometimes("if-missing bridge") {
            goal = goal.if_missing("bridge");
        }
        goal.into()
    }

    /// What other programs do between two runs.
    pub fn interfere(&mut self) {
        for _ in 0..self.random.usize(..3) {
            let (config, name) = (self.pick(&CONFIGS), self.pick(&PLUGINS[..4]));
            match self.random.usize(..12) {
                0..=3 => self.write_config(config),
                4 | 5 => self.write_plugin(name),
                6 => self.write_plugin(&format!("/usr/libexec/cni/{name}")),
                7 => self.link(config, &CONFIGS),
                8 => self.link(name, &["bridge", "tap", "/usr/libexec/cni/bridge"]),
                9 => self.write("/etc/cni/net.d/net/extra.conf", r#"{"type": "portmap"}"#),
                10 => self.write(READY, "yes"),
                _ => {
                    let name = self.pick(&[config, name]);
                    self.story.push(format!("delete {name}"));
                    self.vacate(name);
                }
            }
        }
    }

    fn write_config(&mut self, name: &str) {
        let network = self.pick(&["theirs", "theirs", "net"]);
        let plugin = self.pick(&["bridge", "tap", "calico"]);
        let text = match self.random.usize(..6) {
            0 => "{".into(),
            _ if name.ends_with(".conf") => conf(network, plugin),
            _ => self.some_conflist(network, &[plugin]),
        };
        self.write(name, &text);
    }

    fn write_plugin(&mut self, name: &str) {
        let release = self.pick(&["theirs", "old", "new"]);
        let working = plugin(name, release);
        let text = self.pick(&[&working, &working, &working, "", "#!/bin/sh\nexit 1\n"]);
        self.write(name, text);
    }

    fn some_conflist(&mut self, network: &str, types: &[&str]) -> String {
        conflist(network, self.pick(&["1.0.0", "1.0.0", "1.1.0"]), types)
    }

    fn write(&mut self, name: &str, text: &str) {
        self.story.push(format!("write {name} {text:?}"));
        let file = self.vacate(name);
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o755)).unwrap();
    }

    fn link(&mut self, name: &str, targets: &[&str]) {
        let target = self.pick(targets);
        self.story.push(format!("link {name} to {target}"));
        symlink(target, self.vacate(name)).unwrap();
    }

    /// Returns the real path, in a directory that exists, with nothing there.
    fn vacate(&self, name: &str) -> PathBuf {
        let file = self
            .dir
            .path()
            .join(path_of(name).strip_prefix("/").unwrap());
        fs::create_dir_all(parent(&file)).unwrap();
        if file.symlink_metadata().is_ok() {
            fs::remove_file(&file).unwrap();
        }
        file
    }

    fn sometimes(&mut self, flag: &str) -> bool {
        let is_on = self.random.usize(..4) == 0;
        if is_on {
            self.story.push(format!("  {flag}"));
        }
        is_on
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())]
    }
}
