# shellcheck shell=bash
# From the .deb of the latest release to this one and back, under a running service.
: "${work:?}" "${root:?}" "${here:?}" "${unit:?}" "${bin:?}" "${conflist:?}" "${settings:?}" "${CNI_RELEASES:?}"

# Usage: package_the_release VERSION. Packs it with its own script, unit and settings file.
package_the_release() {
  local source=$work/released-$1
  mkdir "$source"
  git archive "$(scripts/build-released --commit)" | tar -x -C "$source"
  # This build of it is linked dynamically, which the machine can run and its script would refuse.
  sed -i '/INTERP/d' "$source/scripts/package"
  strip -o "$source/binary" "$CNI_RELEASES/$1/cni-installer"
  CNI_BINARY=$source/binary CNI_HOST_BINARY=$source/binary DEB_MAINTAINER=test DPKG_DEB_COMPRESSOR_LEVEL=0 \
    "$source/scripts/package" --to "$source/dist" >/dev/null
  cp "$source"/dist/*.deb "$root/srv/released.deb"
}

# A file that was written again has another inode or change time, even with the same bytes.
fingerprint_of_the_node() {
  find "$bin" "${conflist%/*}" -type f -printf '%p %i %C@ %m %U\n' | sort
  sha256sum "$settings"
  jq .current.number "$root/var/lib/cni-installer/record.json"
}

# Usage: start_the_service_at VERSION
start_the_service_at() {
  cp "$here/test.conflist" "$root/etc/cni-installer"
  declare_version "$1"
  inside systemctl --quiet enable --now "$unit"
  await "the install" is_at "$1"
}

an_upgrade_from_0_3_0_under_a_running_service_keeps_the_node_as_it_is() {
  local release=0.3.0 before pid
  package_the_release "$release"
  wipe_node
  inside dpkg -i /srv/released.deb >/dev/null
  [[ $(inside cni-installer --version) == *" $release" ]] || fail "the old package is not release $release"
  start_the_service_at v1.1.1
  pid=$(main_pid)
  before=$(fingerprint_of_the_node)

  inside systemctl stop mirror.service
  # The packaged settings file may have changed too, and dpkg would then ask which one to keep.
  inside dpkg -i --force-confold /srv/package.deb >/dev/null 2>&1
  runs_in_place_of "$pid" || fail "the service was not restarted"
  inside cat "/proc/$(main_pid)/exe" | cmp - "${CNI_BINARY:?}"
  expect UnitFileState enabled
  await "the status line" status_says 'guarding generation 1'
  await "the node to be in sync" is_at v1.1.1
  diff <(echo "$before") <(fingerprint_of_the_node)

  rm "$bin/bridge"
  await "a repair from the old release's store" is_at v1.1.1

  before=$(fingerprint_of_the_node)
  pid=$(main_pid)
  inside dpkg -i --force-confold /srv/released.deb >/dev/null 2>&1
  runs_in_place_of "$pid" || fail "the service was not restarted on the way back"
  [[ $(inside "/proc/$(main_pid)/exe" --version) == *" $release" ]] || fail "the service is not release $release again"
  await "the status line" status_says 'guarding generation 1'
  diff <(echo "$before") <(fingerprint_of_the_node)
  rm "$bin/bridge"
  await "a repair by the old release" is_at v1.1.1

  inside systemctl start mirror.service
  inside dpkg --purge cni-installer >/dev/null 2>&1
}
