# shellcheck shell=bash
# The first start and later boots, with good and bad settings and mirrors.
: "${root:?}" "${here:?}" "${unit:?}" "${settings:?}"

bad_settings_on_a_new_node_fail_the_unit_for_good() {
  declare_version v1.1.1 'plugin-version = "v1.3.0"'
  if inside systemctl start "$unit" 2>/dev/null; then fail "the service started"; fi
  expect ActiveState failed
  expect ExecMainStatus 2
  await "the hint" logged 'did you mean'
  expect_untouched_node
}

a_node_with_none_of_the_directories_is_ready_before_the_kubelet() {
  declare_version v1.1.1
  inside systemctl --quiet enable "$unit"
  power_off
  wipe_node
  boot
  expect SubState running
  expect NRestarts 0
  expect_config_at_kubelet_start present
  is_at v1.1.1 || fail "the node is not at v1.1.1"
  inside nsenter -m -t "$(property MainPID)" test ! -w /usr -a ! -w /etc/systemd || fail "the sandbox is not in force"
  await "the status line" status_says 'guarding generation 1'
}

a_reboot_with_broken_settings_and_no_mirror_repairs_to_the_record() {
  power_off
  systemctl --quiet --root "$root" disable mirror.service
  echo 'this is not TOML' >"$settings"
  rm -r "$root"/{opt,etc}/cni
  boot
  expect SubState running
  expect_config_at_kubelet_start present
  is_at v1.3.0 || fail "the node is not at v1.3.0"
  await "the status line" status_says 'not valid TOML'
}

has_been_restarted() { (($(property NRestarts) > 0)); }

a_service_that_keeps_failing_does_not_hold_up_the_boot() {
  power_off
  declare_version v1.1.1
  wipe_node
  echo '{' >"$root/etc/cni-installer/test.conflist"
  boot
  expect_config_at_kubelet_start absent
  await "another try" has_been_restarted
  cp "$here/test.conflist" "$root/etc/cni-installer"
}

a_new_node_boots_with_the_mirror_silent() {
  power_off
  wipe_node
  systemctl --quiet --root "$root" enable silent-mirror.socket
  boot
  inside systemctl is-active --quiet silent-mirror.service || fail "the mirror was never asked"
  expect SubState running
  expect NRestarts 0
  expect_config_at_kubelet_start absent
  systemctl --quiet --root "$root" disable silent-mirror.socket
}

a_new_node_boots_with_the_mirror_down_and_installs_when_it_is_back() {
  local waited
  power_off
  wipe_node
  boot
  expect SubState running
  expect_config_at_kubelet_start absent
  waited=$(microseconds_between ExecMainStartTimestampMonotonic ActiveEnterTimestampMonotonic)
  ((waited < 15000000)) || fail "a refused connection held up the boot for $((waited / 1000)) ms"
  inside systemctl start mirror.service
  await "the installation" is_at v1.1.1
  expect NRestarts 0
}
