# shellcheck shell=bash
# The mirror, the registry and the binaries that a release is made from.
: "${repo:?}" "${lab:?}" "${work:?}" "${binary:?}" "${mirror:?}" "${registry:?}"

isolate_the_machine() {
  local dir
  mount -t tmpfs tmpfs "$work"
  mount -t tmpfs tmpfs /run
  # buildah leaves locks and caches in these, /etc/cni among them.
  for dir in /etc /var/lib /var/cache; do
    mkdir -p "/run/overlays$dir"/{upper,work}
    mount -t overlay overlay -o "lowerdir=$dir,upperdir=/run/overlays$dir/upper,workdir=/run/overlays$dir/work" "$dir"
  done
  ip link set lo up
  cd "$work" || exit
  # The tools get none of this user's logins or caches.
  export CARGO_HOME=${CARGO_HOME:-$HOME/.cargo} RUSTUP_HOME=${RUSTUP_HOME:-$HOME/.rustup}
  export GIT_CONFIG_GLOBAL=$HOME/.gitconfig HOME=$work
}

# Serves five real plugins and the stand-in for flannel's as the default releases. For arm64, one stand-in is all of
# them, and the binary.
serve_releases() {
  local settings=$repo/manifests/kubernetes/flannel/config.toml arch plugins flannel tag plugin
  local members=(./{bridge,dhcp,host-local,loopback,portmap})
  mkdir amd64 arm64
  tar -C amd64 -xzf "$lab/cni-plugins-v1.3.0.tgz" "${members[@]}"
  cp "$lab/flannel" amd64
  aarch64-linux-gnu-gcc -static -s -o arm64/loopback -xc - <<<'int main(void) { return 0; }'
  for plugin in bridge dhcp flannel host-local portmap; do cp arm64/loopback "arm64/$plugin"; done
  echo "A stand-in for upstream's licence." | tee {amd64,arm64}/LICENSE >/dev/null
  export CNI_BINARY_AMD64=$binary CNI_BINARY_ARM64=${CNI_BINARY_ARM64:-$work/arm64/loopback}

  tag=$(sed -n 's/^plugins-version = "\(.*\)"/\1/p' "$settings")
  plugins=mirror/containernetworking/plugins/releases/download/$tag/cni-plugins-linux-ARCH-$tag.tgz
  tag=$(sed -n 's/^flannel-version = "\(.*\)"/\1/p' "$settings")
  flannel=mirror/flannel-io/cni-plugin/releases/download/$tag/cni-plugin-flannel-linux-ARCH-${tag:0:6}.tgz
  mkdir -p "${plugins%/*}" "${flannel%/*}"
  for arch in amd64 arm64; do
    tar -C "$arch" -czf "${plugins/ARCH/$arch}" "${members[@]}" ./LICENSE
    tar -C "$arch" -czf "${flannel/ARCH/$arch}" --transform "s/flannel/&-$arch/" flannel
  done
  busybox httpd -p "${mirror#http://}" -h mirror

  CNI_INSTALLER_PLUGINS_SHA256=$(sha256sum "${plugins%/*}"/* | cut -c-64 | paste -sd,)
  CNI_INSTALLER_FLANNEL_SHA256=$(sha256sum "${flannel%/*}"/* | cut -c-64 | paste -sd,)
  export CNI_INSTALLER_MIRROR=$mirror CNI_INSTALLER_PLUGINS_SHA256 CNI_INSTALLER_FLANNEL_SHA256
}

serve_a_registry() {
  jq -n --arg address "$registry" --arg dir "$work/registry" \
    '{version: "0.1", http: {addr: $address}, storage: {filesystem: {rootdirectory: $dir}}}' >registry.json
  docker-registry serve registry.json >registry.log 2>&1 &
  await "the registry to answer" curl -fsS "http://$registry/v2/"
}

# Usage: quietly COMMAND... Shows its output only if it fails.
quietly() {
  "$@" >output 2>&1 || fail "$*" "$(<output)"
}

# Usage: expect_failure MESSAGE COMMAND...
expect_failure() {
  ! "${@:2}" >output 2>&1 || fail "${*:2} succeeded"
  grep -qF -- "$1" output || fail "the error does not say: $1" "$(<output)"
}
