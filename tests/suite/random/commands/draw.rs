//! Draws a node, and the commands that its operator types.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::ground_truth::{BUILT_IN, FURTHER, Machine};
use crate::random::{one_in, pick};
use crate::support::live::*;
use crate::support::*;

const PLUGINS: [&str; 9] = [
    "bandwidth",
    "bridge",
    "firewall",
    "host-local",
    "loopback",
    "macvlan",
    "portmap",
    "ptp",
    "tuning",
];

/// What is on the node before the first command.
#[derive(Clone, Copy, Debug)]
pub enum Scene {
    Empty,
    Flannel,
    /// kindnet, whose config uses `ptp`.
    AnotherCni,
    /// The sample config of a runtime, which sorts behind ours.
    Sample,
    SeveralNetworks,
    /// podman's containers, on a config that is in no file of the conf dir.
    BuiltIn,
}

impl Scene {
    pub const ALL: [Self; 6] = [
        Self::Empty,
        Self::Flannel,
        Self::AnotherCni,
        Self::Sample,
        Self::SeveralNetworks,
        Self::BuiltIn,
    ];
}

/// The choices that make up a config. A change turns one of them.
#[derive(Clone, Debug, PartialEq)]
struct Shape {
    name: &'static str,
    version: &'static str,
    plugin: &'static str,
    bridge: &'static str,
    range: &'static str,
    data_dir: &'static str,
    mtu: u32,
    has_ipv6: bool,
    has_default_route: bool,
    has_route_to_services: bool,
    masquerades: bool,
    chained: Vec<&'static str>,
    /// A mistake that fails every pod.
    mistake: Option<&'static str>,
}

const FLANNELS: Shape = Shape {
    name: "cbr0",
    version: "0.3.1",
    plugin: "flannel",
    bridge: "cni0",
    range: "10.77.0.0/24",
    data_dir: "",
    mtu: 1450,
    has_ipv6: false,
    has_default_route: true,
    has_route_to_services: false,
    masquerades: true,
    chained: Vec::new(),
    mistake: None,
};

impl Shape {
    fn text(&self) -> String {
        let mut routes = Vec::new();
        if self.has_default_route {
            routes.push(json!({"dst": "0.0.0.0/0"}));
        }
        if self.has_route_to_services {
            routes.push(json!({"dst": "10.96.0.0/12"}));
        }
        let mut ipam = json!({"type": "host-local", "dataDir": self.data_dir, "routes": routes});
        let mut settings = json!({"mtu": self.mtu, "bridge": self.bridge, "isGateway": true});
        if self.plugin != "flannel" {
            let ipv6 = if self.bridge == "side0" {
                "fd78::/64"
            } else {
                "fd77::/64"
            };
            let ranges = if self.has_ipv6 {
                vec![self.range, ipv6]
            } else {
                vec![self.range]
            };
            ipam["ranges"] = host_local(&ranges)["ranges"].take();
            settings["ipMasq"] = json!(self.masquerades);
        }
        match self.mistake {
            Some("type") => settings["ipMasq"] = json!("true"),
            Some("file") => ipam["resolvConf"] = json!("/etc/no-such.conf"),
            Some("mtu") => settings["mtu"] = json!(70000),
            _ => {}
        }
        let first = match self.plugin {
            "flannel" => json!({"type": "flannel", "delegate": settings, "ipam": ipam}),
            plugin => with(settings, json!({"type": plugin, "ipam": ipam})),
        };
        let entries: Vec<Value> = [first]
            .into_iter()
            .chain(self.chained.iter().map(|name| chained(name)))
            .collect();
        let name = if self.mistake == Some("name") {
            "n".repeat(240)
        } else {
            self.name.into()
        };
        json!({"name": name, "cniVersion": self.version, "plugins": entries}).to_string()
    }

    /// Returns the shape with one choice changed. A further network keeps its name and its bridge.
    fn changed(&self, rng: &mut Rng, is_further: bool) -> Self {
        let mut shape = Self {
            mistake: None,
            ..self.clone()
        };
        match rng.usize(..16) {
            0 if !is_further => shape.name = pick(rng, &["cbr0", "net"]),
            1 if !is_further => shape.plugin = pick(rng, &["flannel", "bridge", "ptp"]),
            2 if !is_further => shape.bridge = pick(rng, &["cni0", "cni1"]),
            3 if !is_further => {
                shape.range = pick(
                    rng,
                    &[
                        "10.77.0.0/24",
                        "10.78.0.0/24",
                        "192.0.2.128/25",
                        "198.51.100.0/24",
                    ],
                )
            }
            4 => shape.version = pick(rng, &["0.3.1", "0.4.0", "1.0.0"]),
            5 => shape.data_dir = pick(rng, &["", "/var/lib/leases"]),
            6 | 7 => shape.mtu = pick(rng, &[1300, 1400, 1450, 9000]),
            8 => shape.has_ipv6 ^= true,
            9 => shape.has_default_route ^= true,
            10 => shape.has_route_to_services ^= true,
            11 => shape.masquerades ^= true,
            12 => shape.mistake = Some(pick(rng, &["type", "file", "mtu", "name"])),
            _ => {
                let name = pick(
                    rng,
                    &["portmap", "portmap", "firewall", "bandwidth", "tuning"],
                );
                match shape.chained.iter().position(|other| *other == name) {
                    Some(index) => drop(shape.chained.remove(index)),
                    None => shape.chained.push(name),
                }
            }
        }
        // `ptp` takes a host's address only when a pod gets that very one, which no probe would see.
        if shape.plugin == "ptp" && !shape.range.starts_with("10.") {
            shape.range = FLANNELS.range;
        }
        shape
    }
}

fn chained(name: &str) -> Value {
    match name {
        "portmap" => portmap(json!({})),
        "firewall" => json!({"type": "firewall", "backend": "iptables"}),
        "bandwidth" => {
            json!({"type": "bandwidth", "egressRate": 8_000_000, "egressBurst": 800_000})
        }
        _ => tuning(json!({"sysctl": {"net.core.somaxconn": "500"}})),
    }
}

pub struct Command {
    pub line: String,
    /// The config that the line names, for the log.
    pub note: String,
    conflist: Option<Shape>,
    further: Option<Shape>,
}

/// The one who types the commands, and the configs that they have last installed or found.
pub struct Operator {
    conflist: Shape,
    further: Shape,
    /// The texts of the `bridge` configs that another program has put there.
    foreign: Vec<String>,
}

impl Operator {
    /// Puts `scene` on the machine.
    pub fn set_up(scene: Scene, machine: &mut Machine, rng: &mut Rng) -> Self {
        let mut operator = Self {
            conflist: Shape {
                chained: vec!["portmap"],
                ..FLANNELS
            },
            further: Shape {
                name: "side",
                version: "1.0.0",
                plugin: "bridge",
                bridge: "side0",
                range: "10.88.0.0/24",
                ..FLANNELS
            },
            foreign: Vec::new(),
        };
        let live = &machine.live;
        let own = |name, plugin, range| Shape {
            name,
            plugin,
            range,
            ..operator.conflist.clone()
        };
        let foreign = match scene {
            Scene::Empty => None,
            Scene::Flannel => Some((
                pick(rng, &[OURS, "10-flannel-prod.conflist"]),
                operator.conflist.clone(),
            )),
            Scene::AnotherCni => {
                Some(("10-kindnet.conflist", own("kindnet", "ptp", "10.77.0.0/24")))
            }
            Scene::Sample => Some((
                "11-sample.conflist",
                Shape {
                    bridge: "sample0",
                    has_ipv6: true,
                    ..own("sample", "bridge", "10.85.0.0/24")
                },
            )),
            Scene::SeveralNetworks => {
                put(live.node.conf(FURTHER), operator.further.text());
                Some((OURS, own("net", "bridge", "10.77.0.0/24")))
            }
            Scene::BuiltIn => {
                let podmans = Shape {
                    bridge: "podman0",
                    version: "0.4.0",
                    chained: vec!["portmap", "firewall"],
                    ..own("podman", "bridge", "10.89.0.0/24")
                };
                live.put(BUILT_IN, podmans.text());
                None
            }
        };
        if let Some((file, shape)) = foreign {
            put(live.node.conf(file), shape.text());
            live.sh(&format!(
                "mkdir -p /opt/cni/bin; cd /lab/conda/lib/cni; cp /lab/flannel {} /opt/cni/bin",
                PLUGINS.join(" ")
            ));
            if shape.plugin == "bridge" {
                operator.foreign.push(shape.text());
            }
            if !matches!(scene, Scene::Sample) {
                operator.conflist = shape;
            }
        }
        operator.foreign.push(operator.further.text());
        operator
    }

    /// Returns true if the first of `configs` is another program's `bridge`. Without pods, such a
    /// config cannot be told from a runtime's sample.
    pub fn is_sample(&self, configs: &BTreeMap<String, String>) -> bool {
        configs
            .values()
            .next()
            .is_some_and(|first| self.foreign.contains(first))
    }

    pub fn draw(&self, machine: &Machine, rng: &mut Rng) -> Command {
        let live = &machine.live;
        let mut command = Command {
            line: String::new(),
            note: String::new(),
            conflist: None,
            further: None,
        };
        let release = |rng: &mut Rng| {
            format!(
                "--plugins-archive /lab/cni-plugins-{}.tgz",
                pick(rng, &["v1.1.1", "v1.3.0"])
            )
        };
        let flags = match rng.usize(..30) {
            0..=3 => {
                return Command {
                    line: "rollback".into(),
                    ..command
                };
            }
            4 => {
                return Command {
                    line: pick(rng, &["uninstall", "uninstall --restore"]).into(),
                    ..command
                };
            }
            5 => String::new(),
            6..=8 => release(rng),
            9 | 10 => {
                let kept = PLUGINS.iter().filter(|_| !one_in(rng, 6)).copied();
                format!("--prune --only {}", Vec::from_iter(kept).join(","))
            }
            11 => format!(
                "--only {} --remove= --plugin= --plugin flannel=/lab/flannel",
                PLUGINS.join(",")
            ),
            12 => {
                let name = pick(rng, &PLUGINS);
                let others = Vec::from_iter(PLUGINS.into_iter().filter(|other| *other != name));
                format!("--only {} --remove {name}", others.join(","))
            }
            13 => format!(
                "--plugin {}=/lab/conda/lib/cni/{}",
                pick(rng, &["bridge", "portmap", "host-local"]),
                pick(rng, &["static", "portmap"])
            ),
            14 => pick(rng, &["--network=", "--exclusive", "--no-conflist"]).into(),
            15..=17 => {
                let shape = self.further.changed(rng, true);
                live.put(&format!("input/{FURTHER}"), shape.text());
                command.note = format!("{shape:?}");
                command.further = Some(shape);
                format!("--network /input/{FURTHER}")
            }
            _ => {
                let shape = self.conflist.changed(rng, false);
                let flag = live.with_config(&shape.text());
                command.note = format!("{shape:?}");
                command.conflist = Some(shape);
                flag
            }
        };

        // A node that we do not manage has to be told where the plugins are.
        let record = read_if_there(live.node.state("record.json")).unwrap_or("{}".into());
        let plugins = serde_json::from_str::<Value>(&record).unwrap()["current"]["plugins"].take();
        let is_managed = plugins
            .as_object()
            .is_some_and(|plugins| !plugins.is_empty());
        let mut line = format!("install {flags}");
        for (flag, value) in [
            ("--plugins-archive", release(rng)),
            ("--only", format!("--only {}", PLUGINS.join(","))),
            ("flannel=", "--plugin flannel=/lab/flannel".into()),
        ] {
            if !is_managed && !flags.contains(flag) {
                line += &format!(" {value}");
            }
        }
        Command { line, ..command }
    }

    pub fn note_success(&mut self, command: &Command) {
        self.conflist = command.conflist.clone().unwrap_or(self.conflist.clone());
        self.further = command.further.clone().unwrap_or(self.further.clone());
    }
}
