# shellcheck shell=bash
# The part `runtime` of the benchmark: what it costs to ask the lab's real containerd.
: "${work:?}" "${lab:?}" "${rounds:?}"

# Starts a containerd whose socket and directories are those of `root`, and that keeps its own files in `containerd`.
start_containerd() {
  mkdir -p containerd root/run/containerd
  cat >containerd/config.toml <<EOF
version = 2
root = "$work/containerd/root"
state = "$work/containerd/state"
grpc.address = "$work/root/run/containerd/containerd.sock"
plugins."io.containerd.internal.v1.opt".path = "$work/containerd/opt"
plugins."io.containerd.grpc.v1.cri".cni = {bin_dir = "$work/root/opt/cni/bin", conf_dir = "$work/root/etc/cni/net.d"}
EOF
  unshare --mount sh -c 'mount -t tmpfs tmpfs /run && exec "$@"' sh \
    "$lab/debian/usr/bin/containerd" --config containerd/config.toml 2>containerd/log &
  containerd=$!
  until [[ $(ours 2>&1) == *"asked on"* ]]; do kill -0 $containerd && sleep 0.1; done
}

# Usage: out_of_reach COMMAND... Runs it while the socket's directory has another name.
out_of_reach() {
  mv root/run/containerd{,.away}
  "$@"
  mv root/run/containerd{.away,}
}

# Adds the resident and the anonymous KiB of a watcher that has looked at the node a few times to a series.
idle_memory() {
  CNI_INSTALLER_RESYNC=1s start_watcher && sleep 4
  awk '$1 ~ /^(VmRSS|RssAnon):$/ {printf "%s ", $2} END {print ""}' "/proc/${watcher:?}/status" >>"$1.kib"
  stop_watcher
}

runtime() {
  local round series
  use real && fresh && ours --trial off >/dev/null 2>&1
  start_containerd
  for ((round = 0; round < 3 * rounds; round++)); do
    timed asked ours
    out_of_reach timed unasked ours
  done
  report unasked "install on a node that is right, with no socket"
  report asked "the same, asking containerd"
  for ((round = 0; round < 5; round++)); do
    idle_memory asked
    out_of_reach idle_memory unasked
  done
  for series in unasked asked; do
    row "idle watch, containerd $series" "$(median $series.kib 1) KiB resident, $(median $series.kib 2) KiB anonymous"
  done
  kill "$containerd" && wait "$containerd"
}
