//! Debian's own nft, ufw and firewalld on a live node. They are unpacked in the lab, and laid over
//! the node's `/usr`.

use std::process::{Child, Stdio};

use super::live::Live;
use super::*;

/// The config of a D-Bus for this node alone, which starts no services.
const BUS: &str = r#"<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"#;

/// A running firewalld and its bus. Both end when this is dropped.
pub struct Firewalld(Child);

pub fn install(node: &Live) {
    node.put("input/firewalls", "");
    let etc = node.node.root.join("etc");
    sh(&format!(
        "cp /etc/passwd /etc/group /etc/protocols /etc/services {0}; cp -r {1}/. {0}",
        etc.display(),
        lab("firewalls/etc")
    ));
}

/// Enables ufw with its defaults, which let nothing in and route nothing.
pub fn enable_ufw(node: &Live) {
    install(node);
    node.sh(
        "cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
             sed -i '/^IPT_SYSCTL/d' /etc/default/ufw; ufw --force enable",
    );
}

/// Starts firewalld with its defaults.
pub fn start_firewalld(node: &Live) -> Firewalld {
    install(node);
    node.put("etc/bus.conf", BUS);
    node.sh("mkdir -p /run/dbus /var/log");
    let both = "dbus-daemon --config-file=/etc/bus.conf --fork; exec firewalld --nofork --nopid";
    let mut command = node.command(&format!("exec unshare --pid --kill-child sh -ec '{both}'"));
    let daemon = Firewalld(command.stderr(Stdio::null()).spawn().unwrap());
    eventually("firewalld runs", || node.succeeds("firewall-cmd --state"));
    daemon
}

impl Drop for Firewalld {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
