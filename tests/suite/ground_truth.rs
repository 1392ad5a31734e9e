//! Verdicts on mutated configs, against what `cnitool` does with them on a scratch network.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::live::*;
use crate::support::*;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Truth {
    Works,
    FailsWithAHostPort,
    Broken,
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

/// Tries the config with `cnitool` in a copy of the node's network, which is thrown away.
fn truth(live: &Live, number: u64) -> Truth {
    let works = |capabilities: &str| {
        live.succeeds(&format!(
            "export NETCONFPATH=/input/{number} CAP_ARGS='{capabilities}' TIMEOUT=4
             mount -t tmpfs tmpfs /mnt; mkdir /mnt/opt; cp -a /run /mnt/run; mount --bind /mnt/run /run
             for dir in var/lib srv etc/leases opt/leases; do mkdir -p /$dir; mount -t tmpfs tmpfs /$dir; done
             unshare --net sh -ec 'ip link add up0 up type veth peer name wire; ip link set wire up; ip link set lo up
                                   ip route add default dev up0; works pod net'"
        ))
    };
    match works(r#"{"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp"}]}"#) {
        true => Truth::Works,
        false if works("{}") => Truth::FailsWithAHostPort,
        false => Truth::Broken,
    }
}

/// Returns how many configs had each truth, and were refused or not.
fn compare(count: u64) -> BTreeMap<(Truth, bool), usize> {
    let halves = in_parallel(&[(0, "v1.3.0"), (1, "v1.1.1")], |(first, release)| {
        let live = Live::with_plugins(release);
        let chains = working_chains();
        let mut results = Vec::new();
        for seed in (*first..count).step_by(2) {
            let mut random = Rng::with_seed(seed);
            let mut chain = json!(chains[random.usize(..chains.len())]);
            mutate(&mut chain, &mut random);
            let config = chain_of(
                ["0.4.0", "1.0.0"][random.usize(..2)],
                chain.as_array().unwrap(),
            );
            live.put(&format!("input/{seed}/net.conflist"), &config);

            let ran = live.run(&format!(
                "install --dry-run --conflist /input/{seed}/net.conflist"
            ));
            let (truth, is_refused) = (truth(&live, seed), ran.code != Some(0));
            assert!(
                truth == Truth::Broken || !is_refused,
                "seed {seed}: {config} works, but: {}",
                ran.stderr
            );
            if truth != Truth::Works && !is_refused {
                println!("missed, {truth:?}, {}: {config}", ran.json["trial"]);
            }
            results.push((truth, is_refused));
        }
        results
    });

    let mut counts = BTreeMap::new();
    for result in halves.concat() {
        *counts.entry(result).or_default() += 1;
    }
    println!("(truth, refused): {counts:?}");
    counts
}

#[test]
#[ignore = "needs root and .ci/install"]
fn no_working_mutant_is_refused_and_broken_ones_are() {
    let counts = compare(40);
    assert!(
        counts[&(Truth::Works, false)] >= 10 && counts[&(Truth::Broken, true)] >= 10,
        "{counts:?}"
    );
}

#[test]
#[ignore = "takes minutes, and needs root and .ci/install"]
fn long_comparison_with_the_ground_truth() {
    assert!(compare(400).contains_key(&(Truth::Broken, true)));
}
