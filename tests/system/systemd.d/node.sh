# shellcheck shell=bash
# Sets the machine up as a node, and changes its settings.
: "${work:?}" "${root:?}" "${here:?}" "${lab:?}" "${settings:?}"

# Writes the packaged settings file with our keys added. Further arguments are further lines.
declare_version() {
  {
    cat "$work/packaged.toml"
    printf '%s\n' "plugins-version = \"$1\"" "plugins-sha256 = \"$(cut -c-64 "$lab/cni-plugins-$1.tgz.sha256")\"" \
      'mirror = "http://mirror.test:8080"' 'conflist = "test.conflist"' 'conflist-name = "10-test.conflist"' "${@:2}"
  } >"$settings.new"
  mv "$settings.new" "$settings"
}

wipe_node() { rm -rf "$root"/{opt,etc/cni,var/lib/cni-installer}; }

prepare() {
  local version dir
  scripts/package --to "$work/dist" >/dev/null
  create_machine
  for version in v1.1.1 v1.3.0; do
    dir=$root/srv/mirror/containernetworking/plugins/releases/download/$version
    install -Dm644 "$lab/cni-plugins-$version.tgz" "$dir/cni-plugins-linux-$(dpkg --print-architecture)-$version.tgz"
    mkdir "$work/$version"
    tar -C "$work/$version" -xzf "$lab/cni-plugins-$version.tgz"
  done
  cp "$work"/dist/*.deb "$root/srv/package.deb"
  cp "$here"/*.{service,socket} "$root/etc/systemd/system"
  systemd-machine-id-setup --root "$root" 2>/dev/null
  systemctl --quiet --root "$root" enable kubelet.service mirror.service
  boot
}
