//! Mutates working configs at random, and compares our verdict on each with what `cnitool` does
//! with it on a scratch network.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::live::*;
use crate::support::*;

/// Prints what a real pod can do, a line each, and fails if the runtime would fail the pod. It runs
/// in throwaway namespaces. Another node's pod is behind a link as wide as flannel's tunnel.
pub const ABILITIES: &str = r#"#!/bin/sh -e
mount -t tmpfs tmpfs /mnt; cp -a /run /mnt/run; mount --bind /mnt/run /run
for dir in var/lib srv etc/leases opt/leases; do mkdir -p /$dir; mount -t tmpfs tmpfs /$dir; done
echo 0 | tee /proc/sys/net/ipv6/conf/all/accept_dad >/proc/sys/net/ipv6/conf/default/accept_dad
touch /run/far; unshare --net=/run/far true
ip -batch - <<END
link set lo up
link add up0 up type veth peer name wire
link set wire up
route add default dev up0
address add 203.0.113.1/32 dev lo
address add 2001:db8:f::1/128 dev lo
link add tunnel mtu 1450 up type veth peer name far mtu 1450 netns /run/far
address add 10.244.2.2/24 dev tunnel
END
nsenter --net=/run/far sh -ec 'ip link set far up; ip address add 10.244.2.1/24 dev far; ip route add default via 10.244.2.2'
iptables -t nat -N KUBE-MARK-MASQ

config=$NETCONFPATH/net.conflist
in_pod() { nsenter --net=/run/netns/pod "$@"; }
reaches() { in_pod ping -q -c 1 -i 0.2 -w 3 "$@" >/dev/null; }

[ "$RUNTIME" = crio ] || export CAP_ARGS='{"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp"}]}'
result=$(pod add pod net)
[ "$RUNTIME" != crio ] || pod check pod net
in_pod ip -o address show eth0 scope global | grep -q inet
mtu=$(in_pod ip -j link show eth0 | jq '.[0].mtu')

for pair in $(echo "$result" | jq -r '.ips[]? | "\(.address),\(.gateway)"'); do
  address=${pair%%/*} gateway=${pair#*,}
  case $address in
    *:*) family=IPv6 size=$((mtu - 48)) outside=2001:db8:f::1 ;;
    *) family=IPv4 size=$((mtu - 28)) outside=203.0.113.1 ;;
  esac
  in_pod ip -o address show eth0 | grep -q " $address/" || continue
  echo "$family address"
  ip -o address | grep -q " $gateway/" || continue
  reaches -I "$address" "$gateway"
  echo "$family gateway"
  if reaches "$outside"; then echo "$family default route"; fi
  if reaches -I "$address" -M do -s $size "$gateway"; then echo "$family full-size packet"; fi

  [ $family = IPv4 ] || continue
  if grep -q '"flannel"' "$config" && reaches -M do -s $size 10.244.2.1; then echo "full-size packet to another node"; fi
  if [ -n "$CAP_ARGS" ] && jq -e 'any(.plugins[]; .type == "portmap" and .capabilities.portMappings == true)' "$config" >/dev/null; then
    in_pod busybox httpd -p 80 -h /mnt
    curl -s -m 3 --noproxy '*' -o /dev/null "http://$gateway:8080/"
  fi
done
pod del pod net
"#;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Truth {
    Works,
    /// A pod starts, and cannot do all that one of the live config can.
    TakesSomething,
    FailsThePod,
}

/// The JSON pointer of every value below `value`.
fn pointers(value: &Value, here: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, child)| (key.clone(), child))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, child)| (index.to_string(), child))
            .collect(),
        _ => Vec::new(),
    };
    let below = |(key, child): (String, &Value)| {
        [
            vec![format!("{here}/{key}")],
            pointers(child, &format!("{here}/{key}")),
        ]
        .concat()
    };
    children.into_iter().flat_map(below).collect()
}

/// One slip of the kind that people make: a wrong value, type or key, a missing or stray one, a
/// wrong order.
fn mutate(chain: &mut Value, random: &mut Rng) {
    let strays = [
        json!({"mtu": 9000}),
        json!({"mtu": 67}),
        json!({"mtu": 1000}),
        json!({"promiscMode": true}),
        json!({"vlan": 5000}),
        json!({"bridge": "a-name-that-is-too-long"}),
        json!({"bridge": "up0"}),
        json!({"mode": "sideways"}),
        json!({"master": "eth9"}),
        json!({"gateway": "10.99.0.1"}),
        json!({"rangeStart": "10.77.0.200"}),
        json!({"rangeEnd": "10.1.0.9"}),
        json!({"dataDir": "/proc/leases"}),
        json!({"routes": [{"dst": "10.9.0.0/16", "gw": "10.8.0.1"}]}),
        json!({"externalSetMarkChain": "ABSENT"}),
        json!({"conditionsV4": ["--nonsense"]}),
        json!({"mac": "00:00:00:00:00:00"}),
        json!({"isGateway": false}),
        json!({"dns": {"nameservers": ["10.0.0.10"]}}),
        json!({"note": "harmless"}),
        json!({"mtu": 1400}),
        json!({"isDefaultGateway": false}),
        json!({"isDefaultGateway": true}),
        json!({"hairpinMode": false}),
        json!({"externalSetMarkChain": "KUBE-MARK-MASQ"}),
        json!({"sysctl": {"net.ipv4.ip_local_port_range": "20000 60000"}}),
    ];
    let all = pointers(chain, "");
    let pointer = &all[random.usize(..all.len())];
    let (holder, key) = pointer.rsplit_once('/').unwrap();
    let choice = random.usize(..10);
    match (choice, chain.pointer_mut(holder).unwrap()) {
        (0, Value::Object(fields)) => drop(fields.shift_remove(key)),
        (1, Value::Object(fields)) => {
            let value = fields.shift_remove(key).unwrap();
            fields.insert(
                if random.bool() {
                    format!("{key}s")
                } else {
                    key.to_uppercase()
                },
                value,
            );
        }
        (2..=5, Value::Object(fields)) => fields.extend(
            strays[random.usize(..strays.len())]
                .as_object()
                .unwrap()
                .clone(),
        ),
        (0..=3, Value::Array(items)) if items.len() > 1 => items.reverse(),
        _ => {
            let value = chain.pointer_mut(pointer).unwrap();
            *value = match &*value {
                Value::Bool(switch) => {
                    [json!(!switch), json!(switch.to_string())][random.usize(..2)].clone()
                }
                Value::Number(number) => {
                    [json!(0), json!(-1), json!(70000), json!(number.to_string())]
                        [random.usize(..4)]
                    .clone()
                }
                Value::String(text) if text.contains('/') => {
                    json!(
                        text.replace("/24", ["/33", "/31", "/30", ""][random.usize(..4)])
                            .replace("/64", "/129")
                    )
                }
                Value::String(text) => {
                    [json!(""), json!(format!("{text}x")), json!([text])][random.usize(..3)].clone()
                }
                other => [json!(null), json!([other]), json!({})][random.usize(..3)].clone(),
            };
        }
    }
}

/// What `cnitool` gives a pod with this config, or `None` if it fails the pod.
pub fn abilities(live: &Live, runtime: &str, config: &str) -> Option<BTreeSet<String>> {
    live.put("input/truth/net.conflist", config);
    let script = format!(
        "NETCONFPATH=/input/truth RUNTIME={runtime} unshare --net --pid --fork --mount-proc abilities"
    );
    let ran = Ran::of(&mut live.command(&script));
    (ran.code == Some(0)).then(|| ran.stdout.lines().map(String::from).collect())
}

/// Changes a live config with pods once for each seed. Returns each truth, and whether the change
/// was refused.
fn compare_on(
    release: &str,
    runtime: &str,
    seeds: impl Iterator<Item = u64>,
) -> Vec<(Truth, bool)> {
    let live = Live::with_plugins(release);
    live.put("tools/abilities", ABILITIES);
    live.note_pod();
    if runtime == "crio" {
        live.put("etc/crio/crio.conf", "");
    }

    let chains = working_chains();
    let mut live_abilities = BTreeMap::new();
    let mut results = Vec::new();
    for seed in seeds {
        let mut random = Rng::with_seed(seed);
        let original = &chains[random.usize(..chains.len())];
        let mut chain = json!(original);
        mutate(&mut chain, &mut random);
        let version = ["0.4.0", "1.0.0"][random.usize(..2)];
        let (before, config) = (net(original), chain_of(version, chain.as_array().unwrap()));

        put(live.node.conf(OURS), &before);
        let ran = live.install(&config, "--dry-run");
        let is_refused = ran.code != Some(0);
        let truth = match abilities(&live, runtime, &config) {
            None => Truth::FailsThePod,
            Some(has) => {
                let had = live_abilities
                    .entry(before.clone())
                    .or_insert_with(|| abilities(&live, runtime, &before).unwrap_or_default());
                if has.is_superset(had) {
                    Truth::Works
                } else {
                    Truth::TakesSomething
                }
            }
        };

        let case = format!("seed {seed}, {release} on {runtime}: {config}");
        assert!(
            truth != Truth::Works || !is_refused,
            "{case} works, but: {}",
            ran.stderr
        );
        if truth != Truth::Works && !is_refused {
            println!("missed, {truth:?}, {}, {case}", ran.json["trial"]);
        }
        results.push((truth, is_refused));
    }
    results
}

/// Returns how many configs had each truth, and were refused or not.
pub fn compare(count: u64) -> BTreeMap<(Truth, bool), usize> {
    let nodes = [
        (0, "v1.3.0", "containerd"),
        (1, "v1.1.1", "containerd"),
        (2, "v1.3.0", "crio"),
        (3, "v1.1.1", "crio"),
    ];
    let results = in_parallel(&nodes, |(first, release, runtime)| {
        compare_on(release, runtime, (*first..count).step_by(nodes.len()))
    });

    let mut counts = BTreeMap::new();
    for result in results.concat() {
        *counts.entry(result).or_default() += 1;
    }
    println!("(truth, refused): {counts:?}");
    counts
}
