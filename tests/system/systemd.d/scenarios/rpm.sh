# shellcheck shell=bash
# The .rpm, with real rpm and a database of the machine's own.
: "${work:?}" "${root:?}" "${here:?}" "${unit:?}" "${bin:?}" "${conflist:?}" "${settings:?}"

# No package provides /bin/sh here, so dependencies are checked by name instead. Debian's rpm wants --force-debian.
rpm_inside() { inside rpm --dbpath /var/lib/rpm "$@"; }
change_with_rpm() { rpm_inside --force-debian --nodeps "$@"; }

# The same files as version 0.0.1, with another settings file: rpm keeps an edited one anyway if that is unchanged.
package_an_older_rpm() {
  local tree=$work/older/tree
  mkdir -p "$tree"
  rpm2archive - <"$root/srv/package.rpm" | tar -C "$tree" -xz
  echo '# older' >>"$tree/etc/cni-installer/config.toml"
  sed '/_binary_payload/s/w6.xzdio/w1.gzdio/' packaging/rpm/cni-installer.spec >"$work/older/spec"
  rpmbuild -bb --quiet --nodeps --dbpath "$work/older/db" --define "_topdir $work/older" --define "_tmppath $work/older" \
    --define "tree $tree" --define 'package_version 0.0.1' "$work/older/spec"
  cp "$work"/older/RPMS/*/*.rpm "$root/srv/older.rpm"
}

installing_the_rpm_needs_only_a_shell_and_starts_nothing() {
  local needs
  cp "$work"/dist/*.rpm "$root/srv/package.rpm"
  package_an_older_rpm
  needs=$(rpm_inside -qp --requires /srv/package.rpm | grep -vE '^(rpmlib|config)\(' | sort -u)
  [[ $needs == /bin/sh ]] || fail "the .rpm needs $needs"

  wipe_node
  change_with_rpm -i /srv/older.rpm
  rpm_inside -V --nodeps cni-installer
  inside systemctl preset "$unit"
  expect UnitFileState disabled
  expect ActiveState inactive
  expect_untouched_node
}

an_upgrade_of_the_rpm_restarts_the_service_and_keeps_the_settings() {
  local before pid
  start_the_service_at v1.1.1
  pid=$(main_pid)
  before=$(fingerprint_of_the_node)

  change_with_rpm -U /srv/package.rpm 2>/dev/null
  [[ $(rpm_inside -q --qf '%{VERSION}\n' cni-installer) != *0.0.1* ]] || fail "the older package is still there"
  runs_in_place_of "$pid" || fail "the service was not restarted"
  expect UnitFileState enabled
  diff <(echo "$before") <(fingerprint_of_the_node)
  cmp "$settings.rpmnew" manifests/systemd/config.toml
}

removing_the_rpm_stops_the_service_and_leaves_the_network_in_place() {
  change_with_rpm -e cni-installer 2>/dev/null
  expect ActiveState inactive
  expect LoadState not-found
  [[ ! -e $root/usr/bin/cni-installer && ! -L $root/etc/systemd/system/multi-user.target.wants/$unit ]] ||
    fail "the removal left files"
  grep -q mirror.test "$settings.rpmsave"
  diff -r "$work/v1.1.1" "$bin"
  "${CNI_BINARY:?}" status --root "$root" --output json | json_holds .in_sync
}
