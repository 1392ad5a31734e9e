//! The probes to other nodes, on clusters of network namespaces. Real pods say what is true.

use crate::support::cluster::Family::V4;
use crate::support::cluster::*;
use crate::support::*;

/// Whether a packet of `size` bytes from the first pod of `from` reaches that of `to`, and back.
fn pods_talk(from: &Member, to: &Member, family: Family, size: u32, seconds: u32) -> bool {
    let payload = size - if family == V4 { 28 } else { 48 };
    from.succeeds(&format!(
        "nsenter --net=/run/netns/first ping -q -c 1 -i 0.2 -w {seconds} -s {payload} {}",
        to.in_range(family, 2)
    ))
}

#[test]
#[ignore = "needs root and .ci/install"]
fn pods_talk_and_doctor_is_content_on_each_back_end_and_family() {
    for backend in [VXLAN, Backend::HostGw] {
        for families in [IPV4, IPV6, DUAL_STACK] {
            let cluster = Cluster::new(2, backend, families);
            for node in &cluster.nodes {
                node.add_pod("first");
            }
            for &family in families {
                assert!(pods_talk(&cluster[0], &cluster[1], family, 100, 20));
            }
            let ran = cluster[0].run("doctor").ok();
            let checked = ran.json["checked"].to_string();
            assert!(checked.contains("traffic to other nodes"), "{}", ran.stdout);
            assert!(!ran.each("notes", "code").contains(&"peer-unreachable"));
        }
    }
}
