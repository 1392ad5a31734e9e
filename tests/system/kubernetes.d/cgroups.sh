# shellcheck shell=bash
# Each node's kubelet has a cgroup root of its own, in every hierarchy.
: "${cgroup:?}"
mapfile -t hierarchies < <(findmnt -rn -t cgroup,cgroup2 -o TARGET | sort -u)

# make_cgroups NODE
make_cgroups() {
  mkdir "${hierarchies[@]/%//$cgroup.$1}"
}

# remove_cgroups NODE-GLOB. Fails while a process is left in one.
remove_cgroups() {
  local hierarchy dir status=0
  for hierarchy in "${hierarchies[@]}"; do
    for dir in "$hierarchy/$cgroup".$1; do
      [[ ! -d $dir ]] || find "$dir" -depth -type d -delete || status=1
    done
  done
  return "$status"
}
