//! Draws a node's history from a seed: our goals, and what other programs do between them.
//!
//! The generator only describes what happens. The planner's tests play that on a node in memory,
//! and `prediction.rs` plays it in real directories. Few names are used, so that goals and foreign
//! writes often meet at one path.

use fastrand::Rng;
use serde_json::Value;

use super::samples::{OURS, PLUGINS, RELEASES, conf, conflist, install, plugin};
use crate::install::Goal;

/// The file name of our further network.
pub const FURTHER: &str = "50-storage.conflist";
/// The file that `--conflist-after` waits for.
pub const READY: &str = "/run/ready";
/// A copy of `bridge` outside our bin dir, which a runtime may find first.
pub const OTHER_BRIDGE: &str = "/usr/libexec/cni/bridge";

const OURS_RENAMED: &str = "20-ours.conflist";
const CONFIGS: [&str; 7] = [
    "00-link.conflist",
    "05-old.conf",
    "07-rival.conflist",
    OURS,
    OURS_RENAMED,
    FURTHER,
    "90-theirs.conflist",
];

/// What another program does to one file, which is named as `path_of` takes it.
#[derive(Debug)]
pub enum ForeignAct {
    Write {
        name: String,
        text: String,
        /// True if no other file has this text, so that a test can tell whether it was lost.
        is_unique: bool,
    },
    Link {
        name: &'static str,
        target: &'static str,
    },
    Delete {
        name: &'static str,
    },
}

pub struct Generator {
    random: Rng,
    story: Vec<String>,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            story: vec![format!("seed {seed}")],
        }
    }

    /// Returns all that was drawn and noted so far, for the message of a failed test.
    pub fn story(&self) -> String {
        self.story.join("\n")
    }

    pub fn note(&mut self, line: String) {
        self.story.push(line);
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.random.usize(..limit)
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    /// Draws a goal. Half of all goals are an `install` with random flags.
    pub fn goal(&mut self) -> Goal {
        let goal = match self.below(10) {
            0 => Goal::Repair,
            1 => Goal::Keep(None),
            2 => Goal::Rollback,
            3 => Goal::Uninstall,
            4 => Goal::Restore,
            _ => return self.declaration(),
        };
        self.note(format!("{goal:?}"));
        goal
    }

    fn declaration(&mut self) -> Goal {
        let release = self.pick(&RELEASES);
        let leaves_out_bridge = self.below(8) == 0;
        let plugins = &PLUGINS[usize::from(leaves_out_bridge)..self.random.usize(2..=4)];
        let mut goal = install(release, plugins);
        self.note(format!("install {release} {plugins:?}"));

        if self.below(4) > 0 {
            let name = self.pick(&[OURS, OURS, OURS_RENAMED]);
            let types = &["bridge", "portmap"][..self.pick(&[1, 1, 2])];
            let text = self.some_conflist("net", types);
            self.note(format!("  conflist {name} {text}"));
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
        let shared = self.pick(&["bridge", "portmap"]);
        if self.sometimes(&format!("if-missing {shared}")) {
            goal = goal.if_missing(shared);
        }
        if self.sometimes("remove {tap,portmap}") {
            goal = goal.remove("{tap,portmap}");
        }
        goal.into()
    }

    /// Draws one thing that another program does between two of our runs.
    pub fn foreign_act(&mut self) -> ForeignAct {
        let (config, plugin) = (self.pick(&CONFIGS), self.pick(&PLUGINS[..4]));
        let act = match self.below(14) {
            0..=3 => self.foreign_config(config),
            4..=6 => self.foreign_plugin(plugin),
            7 => self.foreign_plugin(&format!("/usr/libexec/cni/{plugin}")),
            8 => ForeignAct::Link {
                name: config,
                target: self.pick(&CONFIGS),
            },
            9 => ForeignAct::Link {
                name: plugin,
                target: self.pick(&["bridge", "tap", OTHER_BRIDGE]),
            },
            10 => write_common("/etc/cni/net.d/net/extra.conf", r#"{"type": "portmap"}"#),
            11 => write_common(READY, "yes"),
            _ => ForeignAct::Delete {
                name: self.pick(&[config, plugin]),
            },
        };
        self.note(format!("{act:?}"));
        act
    }

    fn foreign_config(&mut self, name: &str) -> ForeignAct {
        let network = self.pick(&["theirs", "theirs", "net"]);
        let plugin = self.pick(&["bridge", "bridge", "tap", "calico"]);
        let text = match self.below(6) {
            0 => return write_common(name, "{"),
            _ if name.ends_with(".conf") => conf(network, plugin),
            _ => self.some_conflist(network, &[plugin]),
        };
        if self.below(5) == 0 {
            // Without a serial number, it may be the very text of our own conflist.
            return write_common(name, &text);
        }
        let mut config: Value = serde_json::from_str(&text).unwrap();
        config["serial"] = self.serial().into();
        write_unique(name, config.to_string())
    }

    fn foreign_plugin(&mut self, name: &str) -> ForeignAct {
        match self.below(8) {
            0 => write_common(name, ""),
            1 => write_common(name, "#!/bin/sh\nexit 1\n"),
            2 => write_common(name, &plugin(name, "old")),
            3 => write_common(name, &plugin(name, "new")),
            _ => write_unique(name, plugin(name, &self.serial().to_string())),
        }
    }

    fn some_conflist(&mut self, network: &str, types: &[&str]) -> String {
        conflist(network, self.pick(&["1.0.0", "1.0.0", "1.1.0"]), types)
    }

    /// Returns a number that no earlier act has had, since each act adds a line to the story.
    fn serial(&self) -> usize {
        self.story.len()
    }

    /// Turns a flag on one time in four, and notes it if so.
    fn sometimes(&mut self, flag: &str) -> bool {
        let is_on = self.below(4) == 0;
        if is_on {
            self.note(format!("  {flag}"));
        }
        is_on
    }
}

fn write_unique(name: &str, text: String) -> ForeignAct {
    ForeignAct::Write {
        name: name.into(),
        text,
        is_unique: true,
    }
}

fn write_common(name: &str, text: &str) -> ForeignAct {
    ForeignAct::Write {
        name: name.into(),
        text: text.into(),
        is_unique: false,
    }
}
