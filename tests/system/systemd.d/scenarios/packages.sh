# shellcheck shell=bash
# The .deb and the tarball: what they hold, and installing, upgrading and purging them.
: "${work:?}" "${root:?}" "${here:?}" "${unit:?}" "${bin:?}" "${conflist:?}" "${settings:?}"

the_tarball_matches_its_checksum_and_holds_the_binary_and_the_unit() {
  (cd "$work/dist" && sha256sum --quiet -c ./*.{tar.gz,deb,rpm}.sha256)
  tar -xOzf "$work"/dist/*.tar.gz bin/cni-installer | cmp - "$CNI_BINARY"
  tar -xOzf "$work"/dist/*.tar.gz "lib/systemd/system/$unit" | cmp - "manifests/systemd/$unit"
}

installing_the_package_starts_nothing() {
  local file
  inside dpkg -i /srv/package.deb >/dev/null
  for file in man/man1/cni-installer{,-watch}.1.gz bash-completion/completions/cni-installer \
    zsh/vendor-completions/_cni-installer fish/vendor_completions.d/cni-installer.fish; do
    [[ -s $root/usr/share/$file ]] || fail "the package lacks $file"
  done
  # What the first boot of an image does.
  inside systemctl preset "$unit"
  expect UnitFileState disabled
  expect ActiveState inactive
  expect_untouched_node
  cp "$settings" "$work/packaged.toml"
  cp "$here/test.conflist" "$root/etc/cni-installer"
}

the_unit_is_valid_and_hardened() {
  local complaints
  complaints=$(inside systemd-analyze verify --man=no "$unit" 2>&1)
  [[ -z $complaints ]] || fail "$complaints"
  inside systemd-analyze security --threshold=30 "$unit" | grep 'Overall exposure'
}

every_key_in_the_example_settings_is_known() {
  local key keys help
  keys=$(sed -n 's/^#\([a-z0-9-]*\) = .*/\1/p' "$work/packaged.toml")
  [[ -n $keys ]] || fail "the example has no keys"
  help=$(inside cni-installer watch --help)
  for key in $keys; do
    [[ $help == *" --$key"[\ \[]* ]] || fail "$key is not a setting"
  done
}

an_upgrade_of_the_package_restarts_the_service_and_keeps_the_settings() {
  local pid
  pid=$(main_pid)
  inside dpkg -i /srv/package.deb >/dev/null
  runs_in_place_of "$pid" || fail "the service was not restarted"
  grep -q mirror.test "$settings"
}

stopping_and_purging_leave_the_network_in_place() {
  inside systemctl stop "$unit"
  expect Result success
  inside systemctl start "$unit"
  inside dpkg --purge cni-installer >/dev/null 2>&1
  expect ActiveState inactive
  [[ ! -e $settings && ! -L $root/etc/systemd/system/multi-user.target.wants/$unit ]] || fail "the purge left files"
  diff -r "$work/v1.1.1" "$bin"
  cmp "$here/test.conflist" "$conflist"
  "$CNI_BINARY" status --root "$root" --output json | json_holds .in_sync
}

the_tarball_runs_the_service_with_a_drop_in_for_a_bin_dir_under_home() {
  local drop_in=$root/etc/systemd/system/$unit.d
  mkdir -p "$drop_in" "$root"/{usr/local,etc/cni-installer,home/kubernetes/bin}
  tar -C "$root/usr/local" -xzf "$work"/dist/*.tar.gz
  printf '[Service]\nReadWritePaths=/home/kubernetes/bin\nProtectHome=no\n' >"$drop_in/paths.conf"
  declare_version v1.1.1 'bin-dir = "/home/kubernetes/bin"'
  wipe_node
  inside systemctl --quiet enable --now "$unit"
  expect FragmentPath "/usr/local/lib/systemd/system/$unit"
  diff -r "$work/v1.1.1" "$root/home/kubernetes/bin"
}
