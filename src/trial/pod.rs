//! The life of the trial pod: ADD as libcni would call it, a look at what the pod got, and DEL.

use std::io;
use std::net::{IpAddr, UdpSocket};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use serde_json::{Value, json};

use super::adapt::Entry;
use super::sandbox::Sandbox;
use crate::cni::LOOPBACK;
use crate::cni::SEARCH_PATH;
use crate::cni::config::{NetworkConfig, type_of};
use crate::model::network::Network;
use crate::model::verdict::{Verdict, VerdictKind};
use crate::model::version::Version;
use crate::observe::probe;
use crate::snapshot::trial::Job;
use crate::sys::netlink::Netlink;
use crate::sys::process::{self, Ending};
use crate::text;

const INTERFACE: &str = "eth0";
/// Enough for IPv6 to rule out a duplicate address, where a config insists on that.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(5);
const POD_ARGUMENTS: &str = "IgnoreUnknown=1;K8S_POD_NAMESPACE=cni-installer;K8S_POD_NAME=trial;K8S_POD_INFRA_CONTAINER_ID=trial";

/// The error is the verdict that ends the trial.
type Survived<T> = Result<T, Verdict>;

pub struct Pod<'a> {
    job: &'a Job,
    sandbox: &'a Sandbox,
    deadline: Instant,
}

impl<'a> Pod<'a> {
    pub fn new(job: &'a Job, sandbox: &'a Sandbox) -> Self {
        Self {
            job,
            sandbox,
            deadline: Instant::now() + job.limit,
        }
    }

    pub fn live(&self, config: &NetworkConfig, entries: &[Entry]) -> Survived<Verdict> {
        let loopback = json!({"cniVersion": "0.3.1", "name": "cni-loopback", "type": LOOPBACK});
        self.call("ADD", &loopback, "lo", LOOPBACK)?;

        let version = config.called_with();
        let call = |command: &str, entry: &Entry, previous: &Option<Value>| {
            let mut input = entry.value.clone();
            input["name"] = config.name().into();
            input["cniVersion"] = version.as_str().into();
            if let Some(previous) = previous {
                input["prevResult"] = previous.clone();
            }
            self.call(
                command,
                &input,
                INTERFACE,
                &format!("entry {} ({})", entry.number, type_of(&entry.value)),
            )
        };

        let mut result = None;
        for entry in entries {
            result = Some(call("ADD", entry, &result)?);
        }
        let mut remarks = self.job.unexamined.clone();
        if self.job.needs_address {
            remarks.extend(self.check_network(result.as_ref().unwrap_or(&Value::Null), entries)?);
        }

        // From CNI 0.4.0 on, the runtime keeps the result for DEL.
        let keeps_result = version
            .parse::<Version>()
            .is_ok_and(|version| version.numbers >= [0, 4, 0]);
        let kept = if keeps_result { result } else { None };
        for entry in entries.iter().rev() {
            call("DEL", entry, &kept)?;
        }
        remarks.dedup();
        Ok(Verdict {
            kind: VerdictKind::Passed,
            remarks,
        })
    }

    fn call(&self, command: &str, input: &Value, interface: &str, what: &str) -> Survived<Value> {
        let name = type_of(input);
        let mut plugin = Command::new(Sandbox::bin_dir().join(name));
        plugin
            .env_clear()
            .env("PATH", SEARCH_PATH)
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", "trial")
            .env("CNI_NETNS", Sandbox::pod_namespace())
            .env("CNI_IFNAME", interface)
            .env("CNI_PATH", Sandbox::bin_dir())
            .env("CNI_ARGS", POD_ARGUMENTS);

        let limit = self.deadline.saturating_duration_since(Instant::now());
        let failed = |how: &str| Verdict::failed(format!("{command} failed in {what}: {how}"));
        let (status, stdout, stderr) =
            match process::run(&mut plugin, input.to_string().as_bytes(), limit) {
                Ok(Ending::Exited {
                    status,
                    stdout,
                    stderr,
                }) => (status, stdout, stderr),
                Ok(Ending::TimedOut) => {
                    return Err(failed(&format!(
                        "it gave no answer within {:?}",
                        self.job.limit
                    )));
                }
                Ok(Ending::PrintsWithoutEnd) => return Err(failed("it prints without end")),
                Err(cause) => {
                    return Err(Verdict::not_tried(format!(
                        "{name} cannot start in the sandbox: {cause}"
                    )));
                }
            };

        let reply: Value = serde_json::from_slice(&stdout).unwrap_or_default();
        if status.success() {
            return if command == "DEL" || reply.is_object() {
                Ok(reply)
            } else {
                Err(failed("it printed no result"))
            };
        }
        // A plugin that calls another passes on even what the machine has done to that one.
        probe::check_machine(name, status).map_err(|error| Verdict::not_tried(error.message))?;
        Err(failed(
            &own_words(&reply, &stderr).unwrap_or(status.to_string()),
        ))
    }

    /// Returns what it could not examine.
    fn check_network(&self, result: &Value, entries: &[Entry]) -> Survived<Option<String>> {
        let read = || Netlink::open()?.network();
        let blind = |cause: io::Error| {
            Verdict::not_tried(format!("cannot look at the pod's network: {cause}"))
        };
        let (node_side, pod_side) = (
            read().map_err(blind)?,
            self.sandbox.in_pod(read).map_err(blind)?,
        );

        let is_routable = |address: &IpAddr| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let addresses = pod_side
            .link(INTERFACE)
            .into_iter()
            .flat_map(|link| &link.addresses);
        let addresses: Vec<IpAddr> = addresses
            .map(|address| address.addr())
            .filter(is_routable)
            .collect();
        if addresses.is_empty() {
            let first = entries.first().map_or("", |entry| type_of(&entry.value));
            let reason = format!(
                "ADD succeeded, but entry 1 ({first}) gave the pod no address on {INTERFACE}; check its \"ipam\""
            );
            return Err(Verdict::failed(reason));
        }

        let pairs = gateways(result, &addresses, &node_side);
        let Some((_, gateway)) = pairs.first() else {
            return Ok(Some("the gateway, which the chain does not create".into()));
        };
        if self.any_answers(&pairs).map_err(blind)? {
            return Ok(None);
        }
        Err(Verdict::failed(format!(
            "ADD succeeded, but the pod cannot reach its gateway {gateway}"
        )))
    }

    /// Whether a datagram gets from one of the pod's addresses to its gateway, and back.
    fn any_answers(&self, pairs: &[(IpAddr, IpAddr)]) -> io::Result<bool> {
        let deadline = Instant::now() + GATEWAY_TIMEOUT;
        while Instant::now() < deadline {
            for (address, gateway) in pairs {
                // Each step can fail for as long as an address or a neighbour is not settled.
                let in_pod = self.sandbox.in_pod(|| Ok(UdpSocket::bind((*address, 0))))?;
                if in_pod.and_then(|in_pod| echo(&in_pod, *gateway)).is_ok() {
                    return Ok(true);
                }
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(false)
    }
}

fn echo(in_pod: &UdpSocket, gateway: IpAddr) -> io::Result<()> {
    // Only a pod in a VRF needs this, and only an older kernel refuses it.
    let _ = setsockopt(in_pod, sockopt::BindToDevice, &INTERFACE.into());
    let on_node = UdpSocket::bind((gateway, 0))?;
    for socket in [in_pod, &on_node] {
        socket.set_read_timeout(Some(Duration::from_millis(100)))?;
    }
    in_pod.send_to(b"?", on_node.local_addr()?)?;
    let (_, sender) = on_node.recv_from(&mut [0])?;
    on_node.send_to(b"!", sender)?;
    in_pod.recv(&mut [0]).map(drop)
}

/// Each of the pod's addresses whose gateway the chain has put on the node's side, with that
/// gateway.
fn gateways(result: &Value, addresses: &[IpAddr], node_side: &Network) -> Vec<(IpAddr, IpAddr)> {
    // Up to CNI 0.2.0 a result has one field for each family.
    let listed = result["ips"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|ip| (&ip["address"], &ip["gateway"]));
    let by_family =
        ["ip4", "ip6"].map(|family| (&result[family]["ip"], &result[family]["gateway"]));
    let parse = |text: &Value| text.as_str()?.split('/').next()?.parse::<IpAddr>().ok();
    let is_on_node = |gateway: &IpAddr| {
        node_side
            .links
            .iter()
            .flat_map(|link| &link.addresses)
            .any(|it| it.addr() == *gateway)
    };

    let pairs = listed
        .chain(by_family)
        .filter_map(|(address, gateway)| parse(address).zip(parse(gateway)));
    pairs
        .filter(|(address, gateway)| addresses.contains(address) && is_on_node(gateway))
        .collect()
}

/// Of what a plugin writes to stderr only a panic is shown, since `flannel` puts its whole config
/// there.
fn own_words(reply: &Value, stderr: &[u8]) -> Option<String> {
    let parts: Vec<&str> = ["msg", "details"]
        .iter()
        .filter_map(|key| reply[key].as_str())
        .collect();
    if !parts.is_empty() {
        return Some(text::excerpt(&parts.join("; ")));
    }
    String::from_utf8_lossy(stderr)
        .lines()
        .find(|line| line.starts_with("panic"))
        .map(text::excerpt)
}
