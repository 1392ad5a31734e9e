# shellcheck shell=bash
# Makes every path and kernel setting that a node writes private to the test's namespaces.
: "${work:?}"
node_ip=192.0.2.10
api_ip=10.96.0.1

isolate_the_machine() {
  local dir setting
  mount -t tmpfs tmpfs /run
  # The overlays take the new mount points, so that the machine does not get them.
  for dir in /etc /opt /var/lib /var/cache; do
    mkdir -p "/run/overlays$dir"/{upper,work}
    mount -t overlay overlay -o "lowerdir=$dir,upperdir=/run/overlays$dir/upper,workdir=/run/overlays$dir/work" "$dir"
  done
  for dir in /etc/{cni,containerd} /opt/cni /var/lib/{cni,cni-installer,containerd,containers,kubelet} /var/log; do
    mkdir -p "$work/node$dir" "$dir"
    mount --bind "$work/node$dir" "$dir"
  done
  # The kubelet would set these for the whole kernel, unless it reads the values that it wants.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    [[ -e /proc/sys/${setting%=*} ]] || continue
    install -D <(echo "${setting#*=}") "/run/sysctl/${setting%=*}"
    mount --bind "/run/sysctl/${setting%=*}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /

  # There is no route out. The API's Service address is local, in place of kube-proxy.
  hostname node
  rm -f /etc/hosts /etc/resolv.conf
  printf '127.0.0.1 localhost\n%s node\n' "$node_ip" >/etc/hosts
  touch /etc/resolv.conf
  ip link set lo up
  ip link add eth0 type veth peer name eth0-peer
  ip address add "$node_ip/24" dev eth0
  ip address add "$api_ip/32" dev lo
  ip link set eth0 up
  ip link set eth0-peer up
}

# daemon COMMAND...: runs until the namespaces end.
daemon() {
  "$@" >"$work/logs/$1.log" 2>&1 &
}

oom_kills() {
  awk '$1 == "oom_kill" { print $2 }' /proc/vmstat
}
