# shellcheck shell=bash
# The part `init` of scripts/benchmark: the work of flannel's init container with the minimal image, at its CPU limit.
: "${repo:?}" "${lab:?}" "${binary:?}" "${rounds:?}"

# Lays out the image in ./image. The four real plugins are padded to the size of the default release's.
make_minimal_image() {
  local plugin plugins=source/containernetworking/plugins/releases/download/v1.3.0/cni-plugins-linux-$1-v1.3.0.tgz
  local flannel=source/flannel-io/cni-plugin/releases/download/v0.1.0/cni-plugin-flannel-linux-$1-v0.1.0.tgz
  mkdir -p padded "${plugins%/*}" "${flannel%/*}" image/{dev,proc,run/flannel,sys}
  for plugin in bridge host-local loopback portmap; do
    # Not with zeros, which are copied as holes.
    head -c 6200000 /dev/urandom | cat "$lab/conda/lib/cni/$plugin" - >"padded/$plugin"
    truncate -s 6200000 "padded/$plugin"
  done
  tar -C padded -czf "$plugins" .
  tar -C "$lab" -czf "$flannel" flannel

  install -D "$binary" image/usr/bin/cni-installer
  cp "$repo/manifests/kubernetes/flannel/cni-conf.json" image
  cat >image/config.toml <<END
plugins-version = "v1.3.0"
plugins-sha256 = ["$(sha256sum <"$plugins" | cut -c-64)"]
flannel-version = "v0.1.0"
flannel-sha256 = ["$(sha256sum <"$flannel" | cut -c-64)"]
only = ["bridge", "host-local", "loopback", "portmap", "flannel"]
conflist = "cni-conf.json"
conflist-after = "/run/flannel/subnet.env"
refuse-regressions = true
peer-check = "gate"
END
  "$binary" fetch --unpacked --config image/config.toml --mirror source --to image/usr/share/cni-installer/mirror >/dev/null
  mount --bind image image
  mount --rbind /dev image/dev
  mount -t proc proc image/proc
}

# Usage: run_init_container GROUP FLAG...
run_init_container() (
  echo 0 >"$1/cgroup.procs"
  exec chroot image /usr/bin/cni-installer install --config /config.toml --keep-last-good --require-pin "${@:2}"
)

init() {
  local round trial group name=cni-installer-benchmark-$RANDOM
  # shellcheck disable=SC2034 # It names the files of `timed`.
  local archive=minimal
  make_minimal_image "$(dpkg --print-architecture)"
  if [[ -d /sys/fs/cgroup/cpu ]]; then
    group=/sys/fs/cgroup/cpu/$name && mkdir "$group" && echo 30000 >"$group/cpu.cfs_quota_us"
  else
    group=/sys/fs/cgroup/$name && mkdir "$group" && echo '30000 100000' >"$group/cpu.max"
  fi

  for ((round = 0; round < rounds; round++)); do
    for trial in off require; do
      rm -rf image/{etc,opt,var} && sync -f image
      timed "trial-$trial" run_init_container "$group" --trial "$trial"
    done
    # A new container has a whole period's quota.
    sleep 0.3
    timed restart run_init_container "$group" --trial require
    sleep 0.3
  done
  rmdir "$group"
  report trial-require "init container at 300m: a first install"
  report trial-off "the same with no trial"
  report restart "a restart"
}
