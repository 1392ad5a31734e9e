# shellcheck shell=bash
# Publishing a release, and what the registry then holds.
: "${repo:?}" "${work:?}" "${here:?}" "${binary:?}" "${version:?}" "${name:?}" "${registry:?}" "${image:?}" "${mirror:?}"

publish() { COSIGN_PASSWORD='' "$repo/scripts/publish" --key ours.key "$1"; }

# Usage: verify KEY IMAGE
verify() { cosign verify --key "$1" --insecure-ignore-tlog "$2"; }

# Usage: pull TAG ARCH. Unpacks the image into pulled/TAG/ARCH.
pull() {
  mkdir -p "pulled/$1/$2"
  crane export --platform "linux/$2" "$image:$1" - | tar -C "pulled/$1/$2" -x
}

a_changed_release_is_not_published() {
  COSIGN_PASSWORD='' quietly cosign generate-key-pair --output-key-prefix ours
  cp -r dist changed
  echo >>"changed/$name-flannel.yaml"
  expect_failure "nothing was pushed" publish changed
  [[ -z $(crane catalog "$registry") ]] || fail "the registry is not empty"
}

the_release_is_pushed_and_its_signatures_verify_with_its_key_only() {
  local reference
  quietly publish dist
  for reference in "$image:$version"{,-minimal,-slim} "${image%/*}/charts/cni-installer:$version"; do
    quietly verify ours.pub "$reference"
  done
  quietly cosign verify-blob --key ours.pub --insecure-ignore-tlog --bundle dist/SHA256SUMS{.sigstore.json,}
  COSIGN_PASSWORD='' quietly cosign generate-key-pair --output-key-prefix theirs
  expect_failure signature verify theirs.pub "$image:$version"
}

the_manifest_and_the_chart_name_the_pushed_image() {
  local digest
  digest=$(crane digest "$image:$version")
  grep -qF "image: $image:$version@$digest" "dist/$name-flannel.yaml"
  quietly helm template test --plain-http "oci://${image%/*}/charts/cni-installer" --version "$version" -n kube-flannel
  grep -q "image: .*$image.*@$digest" output
  quietly helm template test "dist/$name.tgz" --set image.tag=other
  grep -qF "image: \"$image:other\"" output
  quietly helm template test "dist/$name.tgz" --set image.repository=registry.test/own
  grep -qF "image: \"registry.test/own:$version\"" output
  quietly helm show chart "dist/$name.tgz"
  grep -qF "cni-installer/minimal-image: $image@$(crane digest "$image:$version-minimal")" output
}

each_architecture_gets_its_own_binary_and_plugins() {
  local arch tag given
  for tag in "$version"{,-minimal,-slim}; do
    quietly crane validate --remote "$image:$tag"
    for arch in amd64 arm64; do
      pull "$tag" "$arch"
      given=CNI_BINARY_${arch^^}
      cmp "pulled/$tag/$arch/usr/bin/cni-installer" "${!given}"
    done
  done
  for tag in "$version"{,-minimal}; do
    [[ $(find "pulled/$tag/arm64" -name '*-arm64-*' ! -name '*.sha256' | wc -l) == 2 ]] ||
      fail "$tag for arm64 lacks its two releases"
    [[ -z $(find "pulled/$tag/arm64" -name '*amd64*') ]] || fail "$tag for arm64 holds files for amd64"
  done
}

the_minimal_image_takes_at_most_20_mb() {
  local bytes
  bytes=$(crane manifest --platform linux/amd64 "$image:$version-minimal" | jq '[.layers[].size] | add')
  echo "# the minimal image is $bytes bytes, compressed"
  ((bytes <= 20000000)) || fail "the minimal image has grown past 20 MB"
}

each_image_has_the_notices_of_its_own_plugins() {
  local tag text file=amd64/usr/share/doc/cni-installer/third-party-plugins.txt
  for tag in "$version"{,-minimal}; do
    for text in "^A stand-in for upstream's licence" '^  github.com/vishvananda/netlink v1\.' \
      '^MISSING: the archive holds no licence file' '^MISSING: its programs record no Go module'; do
      grep -q "$text" "pulled/$tag/$file" || fail "the notices in $tag lack $text"
    done
  done
  grep -q d2g/dhcp4client "pulled/$version/$file" || fail "the notices lack a module of dhcp"
  ! grep d2g/dhcp4client "pulled/$version-minimal/$file" || fail "the minimal image names a module of dhcp"
}

buildah() { command buildah --root "$work/storage" --runroot /run/storage --storage-driver vfs "$@"; }

# The builder is this machine, read-only, with a cargo that hands over the binary under test instead of compiling it.
# So the notices are real. Usage: build_dockerfile TARGET
build_dockerfile() {
  local dir volumes=()
  for dir in /usr /etc/alternatives /var/lib/dpkg "$(rustc --print sysroot)"; do volumes+=(--volume "$dir:$dir:ro"); done
  quietly build_image --signature-policy policy.json --pull-never --isolation chroot "${volumes[@]}" \
    --volume "$CARGO_HOME/registry:/cargo/registry:ro" --identity-label=false --target "$1" --tag "$1" \
    --build-arg BUILDER=localhost/builder --build-arg MIRROR="$mirror" \
    --build-arg PLUGINS_SHA256="$CNI_INSTALLER_PLUGINS_SHA256" --build-arg FLANNEL_SHA256="$CNI_INSTALLER_FLANNEL_SHA256" \
    "$repo"
}

make_the_builder() {
  local container root link
  echo '{"default": [{"type": "insecureAcceptAnything"}]}' >policy.json
  touch registries.conf
  export CONTAINERS_REGISTRIES_CONF=$work/registries.conf
  container=$(buildah from --signature-policy policy.json scratch)
  root=$(buildah mount "$container")
  for link in bin lib lib64; do ln -s "usr/$link" "$root/$link"; done
  install -d -m1777 "$root/tmp"
  install -D "$here/cargo" "$root/stand-in/cargo"
  install "$binary" "$root/stand-in/prebuilt"
  buildah config --env CARGO_HOME=/cargo --env "PATH=/stand-in:$(rustc --print sysroot)/bin:/usr/bin" "$container"
  quietly buildah commit --rm --signature-policy policy.json "$container" localhost/builder
}

listing() { find "$1" -mindepth 1 -printf '%P %y %m %U:%G\n' | sort; }

the_images_equal_the_dockerfiles() {
  local pair target tag built
  make_the_builder
  for pair in "slim:$version-slim" "minimal:$version-minimal" "bundled:$version"; do
    target=${pair%:*} tag=${pair#*:}
    build_dockerfile "$target"
    built=$(buildah mount "$(buildah from --signature-policy policy.json --pull-never "localhost/$target")")
    diff -r "$built" "pulled/$tag/amd64"
    diff <(listing "$built") <(listing "pulled/$tag/amd64")
    diff <(buildah inspect --type image "localhost/$target" | jq -S .OCIv1.config) \
      <(crane config --platform linux/amd64 "$image:$tag" | jq -S .config)
  done
}

# Usage: install_from TAG FLAG... The node is the folder `node`.
install_from() {
  local root=pulled/$1/amd64
  if [[ ! -d $root/node ]]; then
    mkdir -p node "$root"/{dev,node,proc,tmp}
    mount --rbind /dev "$root/dev"
    mount -t proc proc "$root/proc"
    mount --bind node "$root/node"
  fi
  env -u CNI_INSTALLER_MIRROR chroot "$root" /usr/bin/cni-installer install --root /node --no-conflist --mirror /none "${@:2}"
}

each_image_installs_what_it_holds_with_no_mirror() {
  expect_failure "this image was built without dhcp" install_from "$version-minimal"
  quietly install_from "$version-minimal" --only bridge,host-local,loopback,portmap,flannel
  cmp node/opt/cni/bin/loopback amd64/loopback
  [[ ! -e node/opt/cni/bin/dhcp ]] || fail "the minimal image has installed dhcp"
  quietly install_from "$version" --only=
  cmp node/opt/cni/bin/dhcp amd64/dhcp
}
