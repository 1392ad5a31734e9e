# shellcheck shell=bash
# A throwaway machine with systemd as PID 1: this one's /usr under an overlay, and no network but loopback.
# The caller is in a mount namespace of its own, and has set `work` to a tmpfs.

root=${work:?}/root
nspawn=
init=
cgroups=()

# Runs a command in the machine.
inside() {
  timeout 60 nsenter -t "$init" -a -r -w env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"
}

create_machine() {
  local link hierarchy
  mkdir -p "$work"/{upper,overlay} "$root"/{usr,dev,tmp,etc/systemd/system,var/log,var/lib/dpkg/{info,updates}}
  mount -t overlay overlay -o "lowerdir=/usr,upperdir=$work/upper,workdir=$work/overlay" "$root/usr"
  for link in bin sbin lib lib64; do ln -s "usr/$link" "$root/$link"; done
  cp -L /etc/os-release "$root/etc"
  echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
  echo 'root:x:0:' >"$root/etc/group"
  echo '127.0.0.1 localhost mirror.test' >"$root/etc/hosts"
  touch "$root/var/lib/dpkg/status"
  # Of this machine's own units only the journal starts, so none can act on the shared kernel.
  rm -rf "$root"/usr/lib/systemd/{system/*.wants,system-generators} "${root:?}/usr/local"
  mkdir "$root/usr/lib/systemd/system/sysinit.target.wants"
  ln -s ../systemd-journald.service "$root/usr/lib/systemd/system/sysinit.target.wants"
  # nspawn keeps its locks in /run.
  mount -t tmpfs tmpfs /run
  for hierarchy in /sys/fs/cgroup{,/systemd,/unified}; do
    [[ -f $hierarchy/cgroup.procs ]] && cgroups+=("$hierarchy/${work##*/}")
  done
  ((${#cgroups[@]})) || fail "no cgroup hierarchy is mounted for systemd"
}

# Returns once systemd answers, which is before the boot has finished.
power_on() {
  local cgroup
  mkdir "${cgroups[@]}"
  (
    for cgroup in "${cgroups[@]}"; do echo "$BASHPID" >"$cgroup/cgroup.procs"; done
    exec systemd-nspawn --quiet --register=no --keep-unit --private-network --console=pipe --link-journal=no \
      --resolv-conf=off --timezone=off --machine="${work##*/}" --directory="$root" --boot -- --unit=multi-user.target
  ) </dev/null >>"$work/console" 2>&1 &
  nspawn=$!
  await "systemd to answer" answers_or_has_ended
  init=$(find_init) || fail "systemd-nspawn has ended"
}

# Prints the id that the machine's PID 1 has here.
find_init() {
  local children
  children=$(cat "/proc/$nspawn/task/$nspawn/children") && [[ -n $children ]] && echo "${children%% *}"
}

answers_or_has_ended() {
  local pid
  [[ -d /proc/$nspawn ]] || return 0
  pid=$(find_init) && [[ $(cat "/proc/$pid/comm") == systemd && -S /proc/$pid/root/run/systemd/private ]]
}

has_booted() {
  inside systemctl is-active --quiet multi-user.target
}

boot() {
  power_on
  await "the boot to finish" has_booted
}

# Cuts the power of a machine that must be running.
power_off() {
  kill -KILL "$init" || fail "the machine had ended before its power was cut"
  wait "$nspawn" || true
  [[ ! -d /proc/$init ]] || fail "the machine outlived its power cut"
  nspawn=''
  remove_machine
}

# Ends the machine in whatever state it is, and removes its cgroups.
remove_machine() {
  local cgroup
  if [[ -n $nspawn ]]; then
    # The end of its PID 1 takes every process of the machine along.
    kill -KILL "$(find_init || echo "$nspawn")" 2>/dev/null || true
    wait "$nspawn" || true
  fi
  nspawn='' init=''
  for cgroup in "${cgroups[@]}"; do
    [[ ! -d $cgroup ]] || await "$cgroup to empty" find "$cgroup" -depth -type d -delete
  done
}
