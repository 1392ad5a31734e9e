# shellcheck shell=bash
# Builds the shipped Dockerfile from a loopback mirror, and the stand-ins for images that are out of reach.
: "${repo:?}" "${lab:?}" "${work:?}" "${here:?}" "${binary:?}" "${flannel_plugin:?}" "${images:?}"
old=v1.1.1
new=v1.3.0
mirror=http://127.0.0.1:8000

# Suites that run side by side share their images. The first to get here builds them, and the others wait.
get_the_images() {
  mkdir -p "$images"
  ln -s "$images" images
  echo '{"default": [{"type": "insecureAcceptAnything"}]}' >policy.json
  touch registries.conf
  export CONTAINERS_REGISTRIES_CONF=$work/registries.conf
  serve_releases
  # A later release of flannel, whose plugin has other bytes than the bundled one.
  { cat "$flannel_plugin" && echo later; } >later-flannel
  {
    flock 9
    [[ -e images/complete ]] || build_the_images
    touch images/complete
  } 9>images/lock
}

build_the_images() {
  # The compiler is a stand-in that hands over the binary under test. Every other step is the real one.
  stand_in builder "$here/stand-ins/cargo:/bin/cargo" "$here/stand-ins/rustc:/bin/rustc" "$binary:/prebuilt" \
    "$repo/LICENSE:/rust/share/doc/rust/COPYRIGHT-library.html"
  stand_in pause
  local flanneld
  mapfile -t flanneld < <(with_libraries /usr/sbin/ip /usr/sbin/bridge /usr/bin/jq)
  flanneld+=("$here/stand-ins/flanneld:/opt/bin/flanneld")
  stand_in flannel "${flanneld[@]}" "$flannel_plugin:/flannel"
  stand_in later-flannel "${flanneld[@]}" later-flannel:/flannel
  stand_in plugin-1 "$(my_plugin 1):/my-plugin"
  stand_in plugin-2 "$(my_plugin 2):/my-plugin"

  local version
  for version in "$old" "$new"; do
    build "$version" --build-arg MIRROR="$mirror" \
      --build-arg PLUGINS_VERSION="$version" --build-arg PLUGINS_SHA256="$(archive_digest "$version")" \
      --build-arg FLANNEL_SHA256="$(cat flannel.sha256)" --build-arg SETTINGS="$([[ $version == "$old" ]] || cat source.toml)"
  done
  build "$new-minimal" --target minimal --build-arg MIRROR="$mirror" \
    --build-arg PLUGINS_VERSION="$new" --build-arg PLUGINS_SHA256="$(archive_digest "$new")" \
    --build-arg FLANNEL_SHA256="$(cat flannel.sha256)"
  equal "the minimal image holds five plugins" 5 "$(files_of "$new-minimal" | grep -cE '/[0-9a-f]{64}$')"
  build slim --target slim
  equal "the slim image holds only the binary and its notices" usr/bin/cni-installer "$(files_of slim | grep -v /doc/)"
  equal "the default image adds two releases, ready to copy" 2 "$(files_of "$old" | grep -c /contents.json)"
  # buildah leaves a lock in the conf dir, which the scenarios expect to be bare.
  rm -rf /etc/cni/net.d
}

# Lays the lab's real plugins out as GitHub does, with the flannel plugin as the default release.
serve_releases() {
  local arch version dir tag
  arch=$(buildah info | jq -r .host.arch)
  for version in "$old" "$new"; do
    dir=mirror/containernetworking/plugins/releases/download/$version
    mkdir -p "$dir" "plugins/$version"
    ln -s "$lab/cni-plugins-$version.tgz" "$dir/cni-plugins-linux-$arch-$version.tgz"
    tar -C "plugins/$version" -xzf "$lab/cni-plugins-$version.tgz"
  done
  tag=$(default_version flannel)
  dir=mirror/flannel-io/cni-plugin/releases/download/$tag
  mkdir -p "$dir"
  install "$flannel_plugin" "flannel-$arch"
  tar -cz --mtime=@0 "flannel-$arch" | tee "$dir/cni-plugin-flannel-linux-$arch-${tag:0:6}.tgz" | digest >flannel.sha256
  serve_a_source
  daemon busybox httpd -f -vv -p "${mirror#http://}" -h mirror
  eventually "the mirror answers" curl -sS -o /dev/null "$mirror"
}

# A further plugin, `from-source`, which the image of the new plugins bundles.
serve_a_source() {
  cp "plugins/$new/static" mirror/from-source
  printf '[source.from-source]\nurl = "%s"\nsha256 = "%s"\n' "$mirror/from-source" "$(digest <mirror/from-source)" >source.toml
}

# my_plugin RELEASE: the program in the image stand-in-plugin-RELEASE. Any two plugins would do.
my_plugin() {
  if (($1 == 1)); then echo "plugins/$new/sbr"; else echo "plugins/$new/vrf"; fi
}

digest() {
  sha256sum | cut -d' ' -f1
}

archive_digest() {
  cut -d' ' -f1 "$lab/cni-plugins-$1.tgz.sha256"
}

# default_version PROJECT: the release that the binary takes when none is named.
default_version() {
  "$binary" fetch --help | tr -s ' \n' ' ' | grep -oP -- "--$1-version .*?else \K[^]]+"
}

# with_libraries PROGRAM...: the SOURCE:DESTINATION of each file that these programs of the machine need.
with_libraries() {
  { printf '%s\n' "$@" && ldd "$@" | grep -oP '/\S+(?= \(0x)'; } | sort -u | sed 's/.*/&:&/'
}

# stand_in NAME [SOURCE:DESTINATION]...: busybox, asleep until it is stopped, with these files.
stand_in() {
  local container root file
  container=$(buildah from --signature-policy policy.json scratch)
  root=$(buildah mount "$container")
  install -D "$(command -v busybox)" "$root/bin/busybox"
  chroot "$root" /bin/busybox --install -s /bin
  for file in "${@:2}"; do install -D "${file%:*}" "$root${file##*:}"; done
  buildah config --env PATH=/bin --entrypoint '["sh", "-c", "trap exit TERM; sleep 86400 & wait"]' --cmd '' "$container"
  buildah commit -q --rm --signature-policy policy.json "$container" "localhost/stand-in-$1:test" >/dev/null
  save "localhost/stand-in-$1:test" "$1"
}

# build TAG FLAGS...
build() {
  check "the Dockerfile builds $1" build_image --signature-policy policy.json --pull-never --isolation chroot \
    --build-arg BUILDER=localhost/stand-in-builder:test "${@:2}" -t "localhost/cni-installer:$1" "$repo"
  save "localhost/cni-installer:$1" "$1"
  echo "# the image is $(stat -c %s "images/$1.tar") bytes"
}

save() {
  buildah push -q --signature-policy policy.json "$1" "docker-archive:$work/images/$2.tar:$1"
}

files_of() {
  local container
  container=$(buildah from --signature-policy policy.json --pull-never "localhost/cni-installer:$1")
  find "$(buildah mount "$container")" ! -type d -printf '%P\n'
}
