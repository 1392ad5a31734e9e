# shellcheck shell=bash
# The commands of docs/day-two.md as they are written, on two nodes. The page's NODE is node-1, or `page_node`.
: "${repo:?}" "${work:?}" "${old:?}" "${new:?}"
day_two=$repo/docs/day-two.md

# page_block HEADING [NUMBER]: the first block of commands under that heading, or a later one.
page_block() {
  awk -v heading="$1" -v wanted="${2:-1}" '
    /^```/ { is_open = !is_open; is_wanted = $0 == "```sh" && section == heading && ++count == wanted; next }
    !is_open && sub(/^#+ /, "") { section = $0 }
    is_wanted' "$day_two" | grep .
}

# in_the_pages_shell COMMANDS: after the page's first block.
in_the_pages_shell() {
  PATH=$work/stand-ins:$PATH timeout 10m bash -c "$(page_block 'Recipes for a cluster')"$'\n'"NODE=${page_node:-node-1}; $1" </dev/null
}

# as_written HEADING [NUMBER]: runs a block, up to the first command that fails.
as_written() {
  local block
  block=$(page_block "$@") || return
  echo "$*" >>blocks-run
  in_the_pages_shell "set -e; $block"
}

# ends_with STATUS GLOB COMMAND...
ends_with() {
  local output status=0
  output=$("${@:3}" 2>&1) || status=$?
  prints "$2" echo "$output" && prints "$1" echo "$status"
}

debug_pods() {
  kubectl get pods -A -o name | sed -n /node-debugger/p
}

# squeezed COMMAND...: its output with single spaces.
squeezed() {
  "$@" | tr -s ' '
}

# The page then has to work under these components.
flannel_runs_with_fewer_privileges() {
  helm uninstall cni-installer --namespace kube-flannel >/dev/null
  eventually "the release is gone" prints "" release_objects
  use_image "$old"
  use_plugins flannel "$old"
  kubectl annotate nodes --all cni-installer/plugins-version- >/dev/null
  mix flannel loopback-only own-node-only
  apply mixed 2>/dev/null
  rolls_out "with loopback-only and own-node-only, the pods are Ready"
  eventually "each has annotated its own Node" on_each prints "$old" annotation plugins-version
  on node-1 listens_on_loopback_only
  on node-1 changes_only_its_own_node flannel
}

the_page_shows_the_fleet_and_asks_its_nodes() {
  # The residents have the MTU of host-gw, which doctor finds too large for the tunnel.
  delete_pods resident-node-1 resident-node-2
  on node-1 a_pod_gets_a_network resident-node-1
  # flanneld sets this rule, and its stand-in does not.
  on_each inside iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE
  eventually "the table has each node's version, condition and reason" \
    prints "*node-1 $old False NoProblemFound?node-2 $old False NoProblemFound" squeezed as_written 'See every node'
  check "one node answers status, history and doctor, which measures from a pod" \
    ends_with 0 '*In sync: *yes* change *Pods work here*' as_written 'Ask one node'

  on node-1 inside iptables -I FORWARD -j REJECT
  check "asked on all nodes, doctor names a rule in FORWARD on the first, and its status is kept" \
    ends_with 3 '*== node-1*\[forward-dropped\]*REJECT*' as_written 'Ask all nodes'
  on node-1 inside iptables -D FORWARD -j REJECT
  check "the sidecar's status is kept too, and later nodes are still asked" \
    ends_with 1 '== node-?*error: *== node-?*error: *' in_the_pages_shell 'on_all in_sidecar originals /no/such/file'
  check "no debug pod is left" prints "" debug_pods
}

the_page_gets_an_original_back_and_holds_a_node() {
  local node=node-1 running namespaces
  { cat "plugins/$old/tuning" && echo patched; } >their-tuning
  install their-tuning "$node/opt/cni/bin/incoming"
  mv "$node/opt/cni/bin/incoming" "$node/opt/cni/bin/tuning"
  eventually "another installer's plugin is displaced" has_plugins "$old"
  check "the page lists it" prints '*/opt/cni/bin/tuning*' as_written 'Get an original back'
  check "and fetches its bytes" cmp their-tuning tuning

  running=$(incarnation flannel)
  use_image "$new"
  use_plugins flannel "$new"
  echo 'skip = ["tuning"]' >>manifests/flannel/config.toml
  mix flannel loopback-only own-node-only on-delete
  apply mixed
  await "the controller sees the change" flannel_daemonset '.status.observedGeneration == .metadata.generation'
  check "the page's loop updates the other node" as_written 'Hold one node back'
  check "which has the new plugins" on node-2 has_plugin bridge "plugins/$new/bridge"
  equal "the held node has its old pod" "$running" "$(incarnation flannel)"
  check "and its old plugins" has_plugins "$old"
  mix flannel loopback-only own-node-only
  apply mixed
  rolls_out "without on-delete, it follows"

  # The stand-in for ssh leaves out the host and `sudo`.
  mkdir stand-ins
  namespaces=/proc/${holders[$node]:?}/ns
  # shellcheck disable=SC2016 # It is the text of a script.
  printf '#!/bin/sh\nshift 2\nexec nsenter --mount=%s/mnt --pid=%s/pid_for_children "$@"\n' "$namespaces" "$namespaces" |
    install /dev/stdin stand-ins/ssh
  check "the page copies the original back" as_written 'Get an original back' 2
  rm "$node/opt/cni/bin/bridge"
  eventually "the watcher has looked since" has_plugin bridge "plugins/$new/bridge"
  check "and the original stays" has_plugin tuning their-tuning
}

the_page_shows_a_manual_rollback() {
  check "the page rolls one node back" as_written 'Roll one node back'
  eventually "the cluster shows it" prints "*node-1 $old ?*node-2 $new ?*" squeezed as_written 'Roll one node back' 2
  eventually "its condition stays False" on node-1 prints 'False *' condition
  check "and its history says what happened" prints '*rollback*' in_the_pages_shell 'in_sidecar node-1 history'
}

the_page_releases_a_held_node() {
  local first
  use_net_conf '.Backend.Port = 4789'
  mix flannel loopback-only own-node-only
  apply mixed
  the_rollout_reaches_a_node
  eventually "a new port is held at $first" on "$first" is_held
  page_node=$first eventually "the page shows why" prints '*RolloutHeld*are silent*' as_written 'Release one held node'
  page_node=$first check "and releases the node" as_written 'Release one held node' 2
  eventually "the pod's Events say that the hold has ended" on "$first" prints '*Normal HoldEnded*' described_events
  rolls_out "the rollout goes on, and the other node passes by itself"
  check "both have the new port" on_each prints 4789 tunnel_port
}

# mtus: those of the tunnel and the bridge, and of the pods' ports.
mtus() {
  inside ip -json link | jq -r '[.[] | select(.ifname | test("^(flannel|cni0|veth)")).mtu] | unique | join(" ")'
}

the_page_changes_the_mtu() {
  delete_pods resident-node-1
  kubectl create deployment workload --image localhost/stand-in-pause:test --replicas 2 >/dev/null
  await "a workload runs" kubectl rollout status deployment/workload --timeout 1s
  use_net_conf '.Backend.Port = 4789 | .Backend.MTU = 1400'
  apply mixed
  rolls_out "a lower MTU passes the gate"
  check "the page's loop gives it to each node's links and pods" as_written 'Change the MTU'
  eventually "the workload runs again" kubectl rollout status deployment/workload --timeout 1s
  check "everything has the new MTU" on_each prints 1350 mtus
  check "each node was found healthy, and is uncordoned" prints "" \
    kubectl get nodes -o name --field-selector spec.unschedulable=true
}

workload_address() {
  kubectl get pods -l app=workload -o jsonpath='{.items[0].status.podIP}'
}

# The stand-in for flannel's manifest gets this cluster's selector and net-conf.json, as the page asks.
the_page_goes_back_to_stock_flannel() {
  sed 's/, k8s-app: flannel//; s/"Type": "host-gw"/"Type": "vxlan", "Port": 4789, "MTU": 1400/' \
    "${here:?}/stand-ins/stock-flannel.yaml" >kube-flannel.yml
  check "the page's commands run" as_written 'Go back to stock flannel'
  check "the pods are flannel's own" on_each prints "install-cni install-cni-plugin kube-flannel" container_names
  check "no Node has our condition or annotations" prints false \
    jq 'tostring | test("CNIProblem|cni-installer/")' <(kubectl get nodes -o json)
  check "no object of ours is left" prints "" kubectl get -A -o name -l app.kubernetes.io/name=cni-installer \
    configmaps,roles,rolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings
  eventually "each node reaches the workload" on_each inside ping -c 1 -W 1 "$(workload_address)"
  equal "every block of the page has run" "$(grep -c '^```sh' "$day_two")" "$(($(sort -u blocks-run | wc -l) + 1))"
}
