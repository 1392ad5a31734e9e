# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR # main.sh runs the steps.
# Measures flanneld's wait as start-up.sh does, with the minimal image.
: "${here:?}" "${new:?}" "${mirror:?}"
source "$here/start-up.sh"
steps=(build_the_padded_image this_machine_joins write_the_minimal_pods measure_the_start_up)
measured=(minimal)

# The four real plugins are padded to the size of the default release's.
build_the_padded_image() {
  local plugin archive=mirror/containernetworking/plugins/releases/download/$default_size
  archive+=/cni-plugins-linux-$(dpkg --print-architecture)-$default_size.tgz
  mkdir -p padded "${archive%/*}"
  for plugin in bridge host-local loopback portmap; do
    # Not with zeros, which are copied as holes.
    head -c 6200000 /dev/urandom | cat "plugins/$new/$plugin" - >"padded/$plugin"
    truncate -s 6200000 "padded/$plugin"
  done
  tar -C padded -cz . | tee "$archive" | digest >padded.sha256
  build minimal --target minimal --build-arg MIRROR="$mirror" --build-arg FLANNEL_SHA256="$(cat flannel.sha256)" \
    --build-arg PLUGINS_VERSION="$default_size" --build-arg PLUGINS_SHA256="$(cat padded.sha256)"
}

write_the_minimal_pods() {
  use_image minimal
  use_plugins flannel "$new"
  sed -i "s/$(archive_digest "$new")/$(cat padded.sha256)/; s/\"$new\"/\"$default_size\"/" manifests/flannel/config.toml
  echo 'only = ["bridge", "host-local", "loopback", "portmap", "flannel"]' >>manifests/flannel/config.toml
  write_the_manifests_pod minimal
  write_the_stock_pod
}
