//! A node with a network of its own, where real plugins give real pods an address.
//!
//! The calling thread gets new network and mount namespaces. Each command sees the node's root as
//! `/`, with this machine's `/usr` read-only in it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::mounts::Mount;
use super::*;

pub const SUBNET_FILE: &str = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";

pub const WITHOUT_PRIVILEGE: &str = "setpriv --bounding-set -sys_admin,-net_admin";

/// The flags for the real plugins that most tests need. A whole release takes seconds to install.
pub const FEW_PLUGINS: &str = "--plugins-archive /lab/cni-plugins-v1.1.1.tgz --plugin flannel=/lab/flannel \
    --only bridge,host-local,loopback,macvlan,portmap,ptp,sbr,tuning";

/// The source of a program that stands in for a plugin and executes a script. It is needed because
/// the trial refuses plugins that are scripts.
const STAND_IN: &str = r##"
    use std::os::unix::process::CommandExt;
    fn main() {
        if std::env::var("CNI_COMMAND").unwrap() == "VERSION" {
            return println!(r#"{{"supportedVersions":["0.3.1","0.4.0","1.0.0"]}}"#);
        }
        panic!("{}", std::process::Command::new("sh").arg("/etc/stand-in").exec());
    }
"##;
/// What a stand-in does to pass the pod on as it is.
pub const PASSES_ON: &str = "jq .prevResult";

/// Makes the directory `$1` the root, with the lab `$2` and the binary `$3` in it, and runs `$4`.
/// While there is a file `/input/no-iptables`, the node has no iptables. With
/// `/input/firewalls`, it has nft, ufw and firewalld.
const ENTER: &str = r#"
    mount --rbind "$1" "$1"; cd "$1"
    mount -o bind,ro /usr usr; mount -o bind,ro /etc/alternatives etc/alternatives; mount -o bind,ro "$2" lab
    mount -o bind,ro "$3" tools/cni-installer
    if [ -e input/firewalls ]; then mount -t overlay -o "lowerdir=$2/firewalls/usr:/usr" overlay usr; fi
    mount --rbind /dev dev; mount -t proc proc proc; mount -t sysfs sysfs sys
    if [ -e input/no-iptables ]; then mount -t tmpfs tmpfs etc/alternatives; fi
    pivot_root . mnt; cd /; umount -l mnt
    exec sh -ec "$4"
"#;

/// `pod add|del NAME [NETWORK]` does what a runtime does, by libcni.
const POD: &str = r#"#!/bin/sh
[ -e "/run/netns/$2" ] || { mkdir -p /run/netns; touch "/run/netns/$2"; unshare --net="/run/netns/$2" ip link set lo up; }
network=${3:-$(jq -r .name "$(ls "${NETCONFPATH:-/etc/cni/net.d}"/*.conflist | head -n 1)")}
export CNI_PATH=/opt/cni/bin CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=$2"
exec /lab/conda/bin/cnitool "$1" "$network" "/run/netns/$2"
"#;

/// `works NAME` is the ground truth: the pod has an address, and reaches each gateway that is on
/// the node.
const WORKS: &str = r#"#!/bin/sh -e
result=$(pod add "$@")
nsenter --net="/run/netns/$1" ip -o address show eth0 scope global | grep -q inet
for gateway in $(echo "$result" | jq -r '(.ips[]?, .ip4, .ip6) | .gateway // empty'); do
  if ip -o address | grep -q " $gateway/"; then nsenter --net="/run/netns/$1" ping -q -c 1 -i 0.2 -w "${TIMEOUT:-20}" "$gateway" >/dev/null; fi
done
pod del "$@"
"#;

pub struct Live {
    /// The mounts that keep namespaces alive. They are unmounted before the node is removed.
    namespaces: Mutex<Vec<Mount>>,
    pub node: Node,
    /// Its network namespace, where that is not the calling thread's.
    network: Option<File>,
}

/// Returns a path by which another program can open a namespace that this process holds open.
pub fn path_of_namespace(namespace: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

/// Returns a conflist of this CNI version with these entries.
pub fn chain_of(version: &str, entries: &[Value]) -> String {
    json!({"name": "net", "cniVersion": version, "plugins": entries}).to_string()
}

/// Returns `base` with these fields added or replaced.
pub fn with(mut base: Value, fields: Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    base
}

pub fn host_local(subnets: &[&str]) -> Value {
    json!({"type": "host-local", "ranges": subnets.iter().map(|subnet| json!([{"subnet": subnet}])).collect::<Vec<_>>()})
}

pub fn bridge(fields: Value) -> Value {
    with(
        json!({"type": "bridge", "isGateway": true, "ipam": host_local(&["10.77.0.0/24"])}),
        fields,
    )
}

impl Live {
    /// Creates a node with an uplink and a subnet file, and with nothing installed.
    pub fn new() -> Self {
        mounts::isolate();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let live = Self {
            namespaces: Mutex::default(),
            node: Node::new(),
            network: None,
        };
        for dir in [
            "usr",
            "etc/alternatives",
            "lab",
            "dev",
            "proc",
            "sys",
            "mnt",
            "tmp",
            "var/lib",
            "run",
        ] {
            fs::create_dir_all(live.node.root.join(dir)).unwrap();
        }
        chmod(live.node.root.join("tmp"), 0o1777);
        sh(&format!(
            "cd {}; for dir in bin sbin lib lib64; do ln -s usr/$dir .; done; ln -s /run var/run",
            live.node.root.display()
        ));
        for (path, text) in [
            ("tools/cni-installer", ""),
            ("tools/pod", POD),
            ("tools/works", WORKS),
            ("run/flannel/subnet.env", SUBNET_FILE),
        ] {
            live.put(path, text);
        }
        live.sh("ip link set lo up; ip link add up0 type veth peer name wire; ip link set up0 up; ip link set wire up
                 ip address add 192.0.2.2/24 dev up0; ip route add default via 192.0.2.1");
        live
    }

    /// Ties the node to the current network namespace, so that its commands still run there after
    /// the calling thread has moved to another.
    pub fn pinned(mut self) -> Self {
        self.network = Some(File::open("/proc/thread-self/ns/net").unwrap());
        self
    }

    pub fn network_path(&self) -> String {
        path_of_namespace(self.network.as_ref().expect("it is not pinned"))
    }

    /// Creates a node with this release of the real plugins and the stand-in for flannel's. It has
    /// no config.
    pub fn with_plugins(version: &str) -> Self {
        let live = Self::new();
        live.run(&format!("install --no-conflist {}", Self::release(version)))
            .ok();
        live
    }

    pub fn with_few_plugins() -> Self {
        let live = Self::new();
        live.run(&format!("install --no-conflist {FEW_PLUGINS}"))
            .ok();
        live
    }

    pub fn release(version: &str) -> String {
        format!("--plugins-archive /lab/cni-plugins-{version}.tgz --plugin flannel=/lab/flannel")
    }

    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        put(self.node.root.join(path), content);
    }

    /// Puts a plugin at `path` that does what `stand_in_does` last said.
    pub fn put_stand_in(&self, path: &str) {
        static PROGRAM: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let dir = tempfile::tempdir().unwrap();
            put(dir.path().join("plugin.rs"), STAND_IN);
            let path = dir.path().display();
            sh(&format!(
                "rustc -C strip=symbols --out-dir {path} {path}/plugin.rs"
            ));
            fs::read(dir.path().join("plugin")).unwrap()
        });
        self.put(path, &*PROGRAM);
        chmod(self.node.root.join(path), 0o755);
    }

    pub fn stand_in_does(&self, script: &str) {
        self.put("etc/stand-in", script);
    }

    /// Notes a pod on the network `net`, as a runtime does.
    pub fn note_pod(&self) {
        let result = json!({"networkName": "net", "containerId": "old", "ifName": "eth0"});
        self.put("var/lib/cni/results/net-old-eth0", result.to_string());
    }

    pub fn watch(&self, wrapper: &str, args: &str) -> Watcher {
        Watcher::start(&mut self.command(&format!("exec {wrapper} cni-installer watch {args}")))
    }

    /// Makes a network namespace at `path` that outlasts each command.
    pub fn keep_namespace(&self, path: &str) {
        self.put(path, "");
        let real = self.node.root.join(path);
        sh(&format!(
            "unshare --net={} ip link set lo up",
            real.display()
        ));
        self.namespaces.lock().unwrap().push(Mount::made_at(&real));
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("unshare");
        if self.network.is_some() {
            command = Command::new("nsenter");
            command.args([&format!("--net={}", self.network_path()), "unshare"]);
        }
        let binary = match script.contains("CHECKPOINT=") {
            true => BINARY.into(),
            false => binary_under_test(),
        };
        command
            .args(["--mount", "sh", "-ec", ENTER, "enter"])
            .arg(&self.node.root)
            .args([&lab(""), &binary, script]);
        command
            .env_clear()
            .env("PATH", "/tools:/usr/sbin:/usr/bin")
            .env("ALL_PROXY", "http://127.0.0.1:1");
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into()
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.command(script).output().unwrap().status.success()
    }

    pub fn run(&self, args: &str) -> Ran {
        self.run_as("", args)
    }

    /// Runs the binary under a wrapper command, such as `setpriv`.
    pub fn run_as(&self, wrapper: &str, args: &str) -> Ran {
        Ran::of(&mut self.command(&format!(
            "exec {wrapper} /tools/cni-installer {args} --output json"
        )))
    }

    pub fn with_config(&self, text: &str) -> String {
        self.put("input/net.conflist", text);
        "--conflist /input/net.conflist".into()
    }

    pub fn install(&self, config: &str, args: &str) -> Ran {
        self.run(&format!("install {} {args}", self.with_config(config)))
    }
}

/// Returns a conflist of CNI 1.0.0 with these entries.
pub fn net(entries: &[Value]) -> String {
    chain_of("1.0.0", entries)
}

pub fn tuning(fields: Value) -> Value {
    with(json!({"type": "tuning"}), fields)
}

pub fn flannel(delegate: Value) -> Value {
    json!({"type": "flannel", "delegate": with(json!({"hairpinMode": true, "isDefaultGateway": true}), delegate)})
}

pub fn portmap(fields: Value) -> Value {
    with(
        json!({"type": "portmap", "capabilities": {"portMappings": true}}),
        fields,
    )
}

/// Returns chains that give a pod a network. Together they use each reference plugin that this
/// kernel can run.
pub fn working_chains() -> Vec<Vec<Value>> {
    let (v4, v6) = ("10.77.0.0/24", "fd77::/64");
    let plain = || bridge(json!({}));
    vec![
        vec![flannel(json!({})), portmap(json!({}))],
        vec![with(
            flannel(json!({"ipMasq": true})),
            json!({"dataDir": "/srv/flannel", "ipam": {"dataDir": "/etc/leases"}}),
        )],
        vec![
            bridge(json!({"ipMasq": true, "mtu": 1400, "hairpinMode": true})),
            portmap(json!({"snat": true, "markMasqBit": 13})),
        ],
        vec![bridge(
            json!({"ipMasq": true, "ipam": host_local(&[v4, v6])}),
        )],
        vec![bridge(
            json!({"isDefaultGateway": true, "ipam": host_local(&[v6])}),
        )],
        vec![bridge(
            json!({"isGateway": false, "ipam": {"type": "static", "addresses": [{"address": "10.77.0.5/24", "gateway": "10.77.0.1"}]}}),
        )],
        vec![
            json!({"type": "ptp", "ipam": {"type": "host-local", "subnet": v4, "dataDir": "/opt/leases", "routes": [{"dst": "0.0.0.0/0"}]}}),
        ],
        vec![
            json!({"type": "macvlan", "master": "up0", "mode": "bridge", "mtu": 1500, "ipam": host_local(&[v4])}),
        ],
        vec![json!({"type": "macvlan", "ipam": host_local(&[v4])})],
        vec![json!({"type": "host-device", "device": "wire", "ipam": host_local(&[v4])})],
        vec![
            plain(),
            json!({"type": "tuning", "mtu": 1300, "sysctl": {"net.core.somaxconn": "500", "net.ipv4.conf.eth0.arp_notify": "1"}}),
        ],
        vec![
            plain(),
            json!({"type": "bandwidth", "ingressRate": 8_000_000, "ingressBurst": 800_000, "egressRate": 8_000_000, "egressBurst": 800_000}),
        ],
        vec![plain(), json!({"type": "firewall", "backend": "iptables"})],
        vec![plain(), json!({"type": "sbr"})],
    ]
}

/// Counts the processes whose last argument starts with `marker`. A fork that has not yet become
/// another program counts too.
pub fn count_processes(marker: &str) -> usize {
    let is_marked = |name: &String| {
        let arguments = fs::read_to_string(format!("/proc/{name}/cmdline")).unwrap_or_default();
        let last = arguments.split_terminator('\0').next_back();
        last.is_some_and(|argument| argument.starts_with(marker))
    };
    names("/proc").into_iter().filter(is_marked).count()
}
