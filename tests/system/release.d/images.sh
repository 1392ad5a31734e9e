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
  for reference in "$image:$version"{,-slim} "${image%/*}/charts/cni-installer:$version"; do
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
}

each_architecture_gets_its_own_binary_and_plugins() {
  local arch tag given
  for tag in "$version"{,-slim}; do
    quietly crane validate --remote "$image:$tag"
    for arch in amd64 arm64; do
      pull "$tag" "$arch"
      given=CNI_BINARY_${arch^^}
      cmp "pulled/$tag/$arch/usr/bin/cni-installer" "${!given}"
    done
  done
  [[ $(find "pulled/$version/arm64" -name '*-arm64-*' ! -name '*.sha256' | wc -l) == 2 ]] ||
    fail "the arm64 image lacks its two releases"
  [[ -z $(find "pulled/$version/arm64" -name '*amd64*') ]] || fail "the arm64 image holds files for amd64"
}

buildah() { command buildah --root "$work/storage" --runroot /run/storage --storage-driver vfs "$@"; }

# The builder is this machine, read-only, with a cargo that hands over the binary under test instead of compiling it.
# So the notices are real. Usage: build_dockerfile TARGET
build_dockerfile() {
  local dir volumes=()
  for dir in /usr /etc/alternatives /var/lib/dpkg "$(rustc --print sysroot)"; do volumes+=(--volume "$dir:$dir:ro"); done
  quietly buildah build --signature-policy policy.json --pull-never --isolation chroot "${volumes[@]}" \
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
  for pair in "slim:$version-slim" "bundled:$version"; do
    target=${pair%:*} tag=${pair#*:}
    build_dockerfile "$target"
    built=$(buildah mount "$(buildah from --signature-policy policy.json --pull-never "localhost/$target")")
    diff -r "$built" "pulled/$tag/amd64"
    diff <(listing "$built") <(listing "pulled/$tag/amd64")
    diff <(buildah inspect --type image "localhost/$target" | jq -S .OCIv1.config) \
      <(crane config --platform linux/amd64 "$image:$tag" | jq -S .config)
  done
}

the_image_installs_with_no_mirror() {
  local root=pulled/$version/amd64
  mkdir "$root"/{dev,proc,tmp}
  mount --rbind /dev "$root/dev"
  mount -t proc proc "$root/proc"
  quietly env -u CNI_INSTALLER_MIRROR chroot "$root" /usr/bin/cni-installer install --no-conflist --mirror /none
  cmp "$root/opt/cni/bin/loopback" amd64/loopback
}
