# shellcheck shell=bash
# Makes every path and kernel setting that a node writes private to the test's namespaces.
: "${work:?}" "${here:?}" "${cgroup:?}"
# Of the control plane, and of the node that shares its namespaces. The stand-in flanneld knows it too.
host_ip=192.0.2.10
api_ip=10.96.0.1
node_dirs=(/etc/cni /opt/cni /var/lib/{cni,cni-installer,containerd,containers,kubelet} /var/log)

isolate_the_machine() {
  local dir
  mount -t tmpfs tmpfs /run
  # The overlays take the new mount points, so that the machine does not get them.
  for dir in /etc /opt /var/lib /var/cache; do
    mkdir -p "/run/overlays$dir"/{upper,work}
    mount -t overlay overlay -o "lowerdir=$dir,upperdir=/run/overlays$dir/upper,workdir=/run/overlays$dir/work" "$dir"
  done
  mkdir -p /etc/containerd "$work/containerd"
  mount --bind "$work/containerd" /etc/containerd
  cp "$here/containerd.toml" /etc/containerd/config.toml
  mount_the_nodes_own node

  # There is no route out. The API's Service address is local, in place of kube-proxy.
  hostname node
  rm -f /etc/hosts /etc/resolv.conf
  printf '127.0.0.1 localhost\n%s node\n' "$host_ip" >/etc/hosts
  touch /etc/resolv.conf
  ip link set lo up
  # Without an address of its own, a bridge takes that of a port, and so changes it when a node comes or goes.
  ip link add lan address 02:00:00:00:00:10 up type bridge
  ip address add "$host_ip/24" dev lan
  ip address add "$api_ip/32" dev lo
}

# mount_the_nodes_own NODE
mount_the_nodes_own() {
  local dir setting
  for dir in "${node_dirs[@]}"; do
    mkdir -p "$work/$1$dir" "$dir"
    mount --bind "$work/$1$dir" "$dir"
  done
  # The kubelet would set these for the whole kernel, unless it reads the values that it wants.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    [[ -e /proc/sys/${setting%=*} ]] || continue
    install -D <(echo "${setting#*=}") "/run/sysctl/${setting%=*}"
    mount --bind "/run/sysctl/${setting%=*}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
}

# start_the_nodes_daemons NODE ADDRESS. The first boot loads the images.
start_the_nodes_daemons() {
  local image log_prefix=$1-
  daemon containerd
  await "containerd answers" ctr version
  if [[ ! -e $work/$1/has-images ]]; then
    for image in "$work"/images/*.tar; do
      [[ $image == */builder.tar || $image == */slim.tar ]] || ctr -n k8s.io images import "$image" >/dev/null
    done
    touch "$work/$1/has-images"
  fi
  daemon kubelet --kubeconfig "$work/kubeconfig" --config "$here/kubelet.yaml" --node-ip "$2" --cgroup-root "/$cgroup.$1"
}

# daemon COMMAND...: runs until the namespaces end.
daemon() {
  "$@" >>"$work/logs/${log_prefix-}$1.log" 2>&1 &
}

oom_kills() {
  awk '$1 == "oom_kill" { print $2 }' /proc/vmstat
}
