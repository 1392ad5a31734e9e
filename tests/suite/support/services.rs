//! Services on a `Cluster`: the real kube-proxy writes their rules, real servers are their
//! endpoints, and real requests tell whether they work.
//!
//! The API server is a stand-in, which only lists what kube-proxy asks for. busybox's web server
//! stands behind the API's Service, and dnsmasq is the cluster's DNS.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::cluster::Member;
use super::*;

pub const API: &str = "10.96.0.1:443";
pub const DNS: &str = "10.96.0.10:53";
const API_NAME: &str = "kubernetes.default.svc.cluster.local";
/// It outlasts one lost packet.
const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Iptables,
    Nftables,
}

pub const MODES: [Mode; 2] = [Mode::Iptables, Mode::Nftables];

#[derive(Clone)]
pub struct Service {
    /// `namespace/name`.
    name: String,
    address: SocketAddr,
    endpoints: Vec<SocketAddr>,
}

/// A server that ends when this is dropped.
pub struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn service(name: &str, address: &str, endpoints: &[&str]) -> Service {
    Service {
        name: name.into(),
        address: address.parse().unwrap(),
        endpoints: endpoints.iter().map(|each| each.parse().unwrap()).collect(),
    }
}

pub fn api(endpoints: &[&str]) -> Service {
    service("default/kubernetes", API, endpoints)
}

pub fn dns(endpoints: &[&str]) -> Service {
    service("kube-system/kube-dns", DNS, endpoints)
}

impl Service {
    /// Returns the Service and its EndpointSlice.
    fn objects(&self) -> (Value, Value) {
        let (namespace, name) = self.name.split_once('/').unwrap();
        let metadata = json!({"namespace": namespace, "name": name, "labels": {"kubernetes.io/service-name": name}});
        let (port_name, protocol) = match self.address.port() {
            53 => ("dns", "UDP"),
            _ => ("https", "TCP"),
        };
        let ports = |port| json!([{"name": port_name, "protocol": protocol, "port": port}]);
        let family = if self.address.is_ipv4() {
            "IPv4"
        } else {
            "IPv6"
        };
        let ip = self.address.ip();
        let spec = json!({"type": "ClusterIP", "clusterIP": ip, "clusterIPs": [ip], "ipFamilies": [family],
            "ports": ports(self.address.port())});
        let ready =
            |each: &SocketAddr| json!({"addresses": [each.ip()], "conditions": {"ready": true}});
        let slice = json!({"metadata": metadata, "addressType": family,
            "endpoints": Vec::from_iter(self.endpoints.iter().map(ready)),
            "ports": ports(self.endpoints.first().unwrap_or(&self.address).port())});
        (json!({"metadata": metadata, "spec": spec}), slice)
    }
}

/// Writes the kubelet's settings as kubeadm does.
pub fn tell_kubelet(node: &Member, dns: &str) {
    let settings =
        format!("kind: KubeletConfiguration\nclusterDNS:\n- {dns}\nclusterDomain: cluster.local\n");
    node.put("var/lib/kubelet/config.yaml", settings);
}

/// Runs kube-proxy until it has written the rules for `services`. They stay when it ends.
pub fn run_kube_proxy(node: &Member, mode: Mode, services: &[Service]) {
    let (objects, slices): (Vec<Value>, Vec<Value>) = services.iter().map(Service::objects).unzip();
    let is_ipv4 = services[0].address.is_ipv4();
    let (family, pods, own) = match is_ipv4 {
        true => ("IPv4", "10.244.0.0/16", node.address(cluster::Family::V4)),
        false => (
            "IPv6",
            "fd00:10:244::/56",
            node.address(cluster::Family::V6),
        ),
    };
    let this_node = json!({"metadata": {"name": "node"}, "status": {"addresses": [{"type": "InternalIP", "address": own}]}});
    let range = json!({"metadata": {"name": "kubernetes"}, "spec": {"cidrs": ["10.96.0.0/12", "fd00:96::/112"]}});
    let server = node.inside(|| {
        Server::new(move |request, out| {
            let (kind, version, items) = match request.target.split('?').next().unwrap() {
                _ if request.target.contains("watch=true") => return reply(out, 200, "", b""),
                "/api/v1/nodes" => ("NodeList", "v1", json!([this_node])),
                "/api/v1/services" => ("ServiceList", "v1", json!(objects)),
                "/apis/discovery.k8s.io/v1/endpointslices" => ("EndpointSliceList", "discovery.k8s.io/v1", json!(slices)),
                "/apis/networking.k8s.io/v1/servicecidrs" => ("ServiceCIDRList", "networking.k8s.io/v1", json!([range])),
                _ => return reply(out, 404, "", b""),
            };
            let list = json!({"kind": kind, "apiVersion": version, "metadata": {"resourceVersion": "1"}, "items": items});
            reply(out, 200, "Content-Type: application/json\r\n", list.to_string().as_bytes());
        })
    });

    if mode == Mode::Nftables {
        firewalls::install(node);
        node.sh("nft delete table ip kube-proxy || true");
    }
    let mut command = node.command(&format!(
        "ALL_PROXY= exec /lab/conda/bin/kube-proxy -v 2 --master {} --hostname-override node --proxy-mode {} \
         --cluster-cidr {pods} --healthz-bind-address= --metrics-bind-address= --oom-score-adj=0 --conntrack-max-per-core=0 \
         --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0",
        server.url,
        format!("{mode:?}").to_lowercase()
    ));
    let mut proxy = Daemon(command.stderr(Stdio::piped()).spawn().unwrap());
    let mut log = String::new();
    for line in BufReader::new(proxy.0.stderr.take().unwrap()).lines() {
        let line = line.unwrap();
        assert!(!line.to_lowercase().contains("sync failed"), "{log}{line}");
        if line.contains("SyncProxyRules complete") && line.contains(family) {
            return;
        }
        log += &format!("{line}\n");
    }
    panic!("kube-proxy has ended: {log}");
}

/// Returns the path of a pod's network namespace.
pub fn pod(node: &Member, name: &str) -> String {
    format!("{}/run/netns/{name}", node.node.root.display())
}

/// Starts a server in a network namespace, and waits until it has its port.
fn start_server(namespace: &str, port: u16, arguments: &str) -> Daemon {
    let mut command = Command::new("nsenter");
    command
        .arg(format!("--net={namespace}"))
        .args(arguments.split_whitespace());
    let daemon = Daemon(command.stderr(Stdio::null()).spawn().unwrap());
    eventually("the server listens", || {
        !sh(&format!(
            "nsenter --net={namespace} ss -Hlntu sport = {port}"
        ))
        .is_empty()
    });
    daemon
}

pub fn serve_http(namespace: &str, port: u16) -> Daemon {
    start_server(
        namespace,
        port,
        &format!("busybox httpd -f -p {port} -h /proc/sys/net/unix"),
    )
}

/// Starts a DNS server that knows only the API's name, at the address of `api`. Without that, it
/// refuses every question.
pub fn serve_dns(namespace: &str, api: Option<&str>) -> Daemon {
    let address = api.map(|api| api.parse::<SocketAddr>().unwrap().ip());
    let record = address.map_or(String::new(), |ip| {
        format!("--host-record={API_NAME},{ip} --local=/#/")
    });
    let plain = "dnsmasq -k -u root --conf-file=/dev/null --pid-file= --no-resolv --no-hosts --log-facility=-";
    start_server(namespace, 53, &format!("{plain} {record}"))
}

/// Returns true if a request from this network namespace gets an answer: by DNS if the port is 53,
/// and else by HTTP. It shares no code with `doctor`.
pub fn answers(namespace: &str, server: &str) -> bool {
    let server: SocketAddr = server.parse().unwrap();
    let request = if server.port() == 53 {
        ask_dns
    } else {
        get_page
    };
    mounts::in_network(namespace, || request(server).unwrap_or(false))
}

fn get_page(server: SocketAddr) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect_timeout(&server, PATIENCE)?;
    // The connection is there, so only a busy machine can delay the answer.
    stream.set_read_timeout(Some(4 * PATIENCE))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut start = [0; 4];
    stream.read_exact(&mut start)?;
    Ok(&start == b"HTTP")
}

fn ask_dns(server: SocketAddr) -> std::io::Result<bool> {
    let (any, kind) = if server.is_ipv4() {
        ("0.0.0.0:0", 1)
    } else {
        ("[::]:0", 28)
    };
    let socket = UdpSocket::bind(any)?;
    socket.connect(server)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let name = b"\x0akubernetes\x07default\x03svc\x07cluster\x05local\0";
    socket.send(&[&b"id\x01\0\0\x01\0\0\0\0\0\0"[..], name, &[0, kind, 0, 1]].concat())?;
    let mut answer = [0; 512];
    socket.recv(&mut answer)?;
    Ok(answer[7] > 0)
}

/// Returns the command that starts a pod whose port 80 is the node's port 8080. The keys are spelt
/// as containerd spells them.
pub fn add_with_host_port(name: &str) -> String {
    let mapping = json!({"HostPort": 8080, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""});
    format!(
        "export CAP_ARGS='{}'; pod add {name}",
        json!({"portMappings": [mapping]})
    )
}
