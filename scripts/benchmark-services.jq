# What kube-proxy asks an API server for, by path: the API's Service, the DNS's and 5,000 more.
def list($version; $kind; $items): {apiVersion: $version, kind: $kind, metadata: {resourceVersion: "1"}, items: $items};
def metadata: {namespace, name, labels: {"kubernetes.io/service-name": .name}};

[
  {namespace: "default", name: "kubernetes", ip: "10.96.0.1", port: {name: "https", protocol: "TCP", port: 443},
   target: 6443, endpoints: ["192.0.2.1"]},
  {namespace: "kube-system", name: "kube-dns", ip: "10.96.0.10", port: {name: "dns", protocol: "UDP", port: 53},
   target: 53, endpoints: ["10.128.0.251"]},
  (range(5000) | "\(. / 250 | floor).\(. % 250 + 2)" as $host
   | {namespace: "shop", name: "service-\(.)", ip: "10.97.\($host)", port: {name: "http", protocol: "TCP", port: 80},
      target: 8080, endpoints: ["10.129.\($host)", "10.130.\($host)"]})
] | {
  "api/v1/nodes": list("v1"; "NodeList";
    [{metadata: {name: "node"}, status: {addresses: [{type: "InternalIP", address: "192.0.2.10"}]}}]),
  "api/v1/services": list("v1"; "ServiceList";
    map({metadata: metadata, spec: {clusterIP: .ip, clusterIPs: [.ip], ipFamilies: ["IPv4"], ports: [.port]}})),
  "apis/discovery.k8s.io/v1/endpointslices": list("discovery.k8s.io/v1"; "EndpointSliceList";
    map({metadata: metadata, addressType: "IPv4", ports: [.port + {port: .target}], endpoints: [{addresses: (.endpoints[] | [.])}]})),
  "apis/networking.k8s.io/v1/servicecidrs": list("networking.k8s.io/v1"; "ServiceCIDRList";
    [{metadata: {name: "kubernetes"}, spec: {cidrs: ["10.96.0.0/12"]}}])
}
