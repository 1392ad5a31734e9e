# shellcheck shell=bash
# What the scenarios ask of the service and the node.
: "${work:?}" "${root:?}" "${here:?}" "${unit:?}" "${bin:?}" "${conflist:?}"

property() { inside systemctl show --value -p "$1" "$unit"; }

has() { [[ $(property "$1") == "$2" ]]; }

expect() { has "$1" "$2" || fail "$1 is $(property "$1"), not $2"; }

status_says() { [[ $(property StatusText) == *"$1"* ]]; }

# Usage: logged TEXT [LATER-TEXT]
logged() { [[ $(inside journalctl -b -o cat -u "$unit") == *"$1"*"${2:-}"* ]]; }

# Prints the service's process id, and fails when it has none.
main_pid() { property MainPID | grep -x '[1-9][0-9]*'; }

# Usage: microseconds_between PROPERTY LATER-PROPERTY. Fails when systemd has not set both.
microseconds_between() {
  local from to
  from=$(property "$1") && to=$(property "$2") && ((from > 0 && to >= from)) && echo $((to - from))
}

runs_in_place_of() {
  local pid
  has SubState running && pid=$(main_pid) && [[ $pid != "$1" ]]
}

pause_service() {
  local pid
  pid=$(main_pid)
  inside systemctl kill --kill-who=main -s STOP "$unit"
  await "the pause" inside grep '^State:.*stopped' "/proc/$pid/status"
}

expect_config_at_kubelet_start() {
  [[ $(inside cat /run/config-at-start) == "$1" ]] || fail "the config was not $1 when the kubelet started"
}

expect_untouched_node() {
  [[ ! -e $root/opt/cni && ! -e $root/etc/cni && ! -e $root/var/lib/cni-installer ]] || fail "the node was changed"
}

# Compares the node with the archive itself, and then asks `status`.
is_at() {
  diff -r "$work/$1" "$bin" && cmp "$here/test.conflist" "$conflist" && inside cni-installer status
} >/dev/null 2>&1
