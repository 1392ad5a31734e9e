# shellcheck shell=bash
# Drift, repaired from within the unit's sandbox.
: "${work:?}" "${root:?}" "${unit:?}" "${bin:?}" "${conflist:?}"

drift_is_repaired_with_the_mirror_down() {
  inside systemctl stop mirror.service
  echo broken >"$bin/portmap"
  rm "$bin/bridge"
  chmod 644 "$bin/loopback"
  chown 1000 "$bin/host-local"
  echo '{}' >"$conflist"
  echo '{"name":"old","cniVersion":"0.3.1","type":"bridge"}' >"$root/etc/cni/net.d/05-old.conf"
  await "the repair" is_at v1.1.1
  [[ $(stat -c '%a %u' "$bin"/{loopback,host-local}) == $'755 0\n755 0' ]] || fail "a mode or owner is wrong"
  [[ ! -e $root/etc/cni/net.d/05-old.conf ]] || fail "the stale config is still there"
}

# The service is held still, or its repair would race with rm.
while_paused() {
  pause_service
  "$@"
  inside systemctl kill --kill-who=main -s CONT "$unit"
}

recreate_bin_dir_for_another_user() {
  rm -r "$bin"
  install -d -m 750 -o 1000 -g 1000 "$bin"
  install -m 4755 -o 1000 "$work/v1.3.0/bridge" "$bin"
}

a_bin_dir_recreated_by_another_user_is_filled_again() {
  while_paused recreate_bin_dir_for_another_user
  await "the repair" is_at v1.1.1
  [[ $(stat -c '%a %u' "$bin") == '750 1000' ]] || fail "the bin dir's mode or owner was changed"
}

deleted_parent_directories_are_made_again() {
  while_paused rm -r "$root"/{opt,etc}/cni
  await "the repair" is_at v1.1.1
  expect NRestarts 0
}
