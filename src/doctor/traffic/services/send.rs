//! Calls Services from running pods, and their endpoints too if a call fails.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use crate::doctor::traffic::pods::open_namespace;
use crate::doctor::traffic::send::spawn;
use crate::node::Netlink;
use crate::sys::{Call, CallResult, Error, ErrorKind, Pace, Result, Root, make_calls, parallel};

/// Each call goes to an endpoint picked at random, so this many are made for each further endpoint.
const CALLS_PER_ENDPOINT: usize = 6;
/// The most calls from one pod to a Service at once, and the most endpoints that it calls.
const MAX_CALLS: usize = 12;

/// The calls to one Service.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ServiceCalls {
    /// The network namespaces of the pods that call.
    pub namespaces: Vec<PathBuf>,
    pub call: Call,
    pub endpoints: Vec<SocketAddr>,
}

/// The results in the order of `ServiceCalls::namespaces`. A pod that has ended gives `None`.
pub type ServiceReplies = Vec<Option<PodCalls>>;

/// What became of one pod's calls. Unless a call to the Service failed, no endpoint was called.
#[derive(Clone, Debug, Default)]
pub struct PodCalls {
    pub to_service: Vec<CallResult>,
    /// The results of calling each endpoint at its own address.
    pub to_endpoints: Vec<CallResult>,
    /// The same, from the node.
    pub from_node: Vec<CallResult>,
    /// The names of the firewall tables inside the pod.
    own_tables: Vec<String>,
}

impl PodCalls {
    pub fn have_all_arrived(&self) -> bool {
        self.to_service.iter().all(|result| result.has_arrived())
    }

    /// Returns true if the pod's own firewall may be behind these results. Any rule there may stop
    /// a call, and a mesh's NAT rules have its proxy accept every connection.
    pub fn may_be_pods_doing(&self, is_tcp: bool) -> bool {
        if self.have_all_arrived() {
            is_tcp && self.own_tables.iter().any(|table| table == "nat")
        } else {
            !self.own_tables.is_empty()
        }
    }
}

/// Makes the calls to all `services` from all their pods at once.
pub fn call_services(root: &Root, services: &[ServiceCalls]) -> Vec<Result<ServiceReplies>> {
    let cannot_call = |cause| Error::new(ErrorKind::Io, format!("no call can be made: {cause}"));
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for calls in services {
            let start = |path| spawn(scope, move || call_from_pod(root, path, calls));
            let paths = calls.namespaces.iter().map(PathBuf::as_path);
            threads.push(paths.map(start).collect::<io::Result<Vec<_>>>());
        }
        let join_all = |threads: io::Result<Vec<_>>| {
            threads?
                .into_iter()
                .map(parallel::join)
                .collect::<io::Result<ServiceReplies>>()
        };
        threads
            .into_iter()
            .map(|threads| join_all(threads).map_err(cannot_call))
            .collect()
    })
}

/// Returns the names of the tables of nftables and of legacy iptables, in this thread's network.
fn firewall_tables() -> Vec<String> {
    let tables = Netlink::nft_tables().unwrap_or_default();
    let mut names = Vec::from_iter(tables.into_iter().map(|table| table.name));
    for family in ["ip", "ip6"] {
        let legacy = fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names"));
        names.extend(legacy.unwrap_or_default().lines().map(String::from));
    }
    names
}

/// Calls the Service from one pod. If a call gets no good answer at once, all are made again with
/// more patience, beside one to each endpoint from the pod and from the node.
fn call_from_pod(root: &Root, path: &Path, calls: &ServiceCalls) -> io::Result<Option<PodCalls>> {
    let Some(namespace) = open_namespace(root, path)? else {
        return Ok(None);
    };
    let count = 1 + CALLS_PER_ENDPOINT * calls.endpoints.len().saturating_sub(1);
    let to_service = vec![calls.call.clone(); count.min(MAX_CALLS)];
    let own_tables = namespace.run(|| Ok(firewall_tables()))?;
    let at_once = namespace.run(|| make_calls(&to_service, Pace::Quick))?;
    if at_once.iter().all(|result| result.has_arrived()) {
        return Ok(Some(PodCalls {
            to_service: at_once,
            own_tables,
            ..PodCalls::default()
        }));
    }

    let to_endpoint = |to: &SocketAddr| Call {
        to: *to,
        ..calls.call.clone()
    };
    let to_endpoints = Vec::from_iter(calls.endpoints.iter().take(MAX_CALLS).map(to_endpoint));
    // The endpoints come first, since a host sends only a few refusals a second.
    let all = [&to_endpoints[..], &to_service].concat();
    let (mut from_pod, from_node) = thread::scope(|scope| {
        let from_node = spawn(scope, || make_calls(&to_endpoints, Pace::Thorough))?;
        let from_pod = namespace.run(|| make_calls(&all, Pace::Thorough))?;
        io::Result::Ok((from_pod, parallel::join(from_node)?))
    })?;
    let replies = PodCalls {
        to_service: from_pod.split_off(to_endpoints.len()),
        to_endpoints: from_pod,
        from_node,
        own_tables,
    };
    Ok(open_namespace(root, path)?.map(|_still_there| replies))
}
