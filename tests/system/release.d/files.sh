# shellcheck shell=bash
# What scripts/release writes.
: "${repo:?}" "${binary:?}" "${version:?}" "${name:?}" "${image:?}"

release() { "$repo/scripts/release" --image "$image" --to dist "$@"; }

a_release_with_a_mistake_is_refused_and_leaves_nothing() {
  expect_failure "but Cargo.toml has version" release --tag v0.0.1
  expect_failure "with no tag" release --image "$image:latest"
  expect_failure "mirror exists" release --to mirror
  CNI_INSTALLER_PLUGINS_SHA256='' expect_failure "cannot bundle the plugins" release
  CNI_INSTALLER_SKIP=flannel expect_failure "but the manifests name" release
  CNI_BINARY_ARM64=$binary expect_failure "not a binary for arm64" release --arch arm64
  [[ ! -e dist ]] || fail "a failed release left files"
}

one_command_makes_every_file() {
  quietly release --tag "v$version"
  (cd dist && sha256sum --quiet --strict -c SHA256SUMS)
  diff <(cut -c67- dist/SHA256SUMS | sort) <(
    printf '%s\n' "$name"-linux-{amd64,arm64}.{tar.gz,cdx.json} "cni-installer_${version}"_{amd64,arm64}.deb \
      "$name"-1.{x86_64,aarch64}.rpm "$name"{,-minimal,-slim}.oci.tar "$name"{.tgz,-flannel.yaml,-source.tar.gz} \
      "$name"-minimal-linux-{amd64,arm64}.cdx.json images.txt | sort
  )
  tar -xOzf "dist/$name-source.tar.gz" "$name/data/catalog.txt" | cmp - "$repo/data/catalog.txt"
}

each_package_holds_its_binary_and_the_notices() {
  local pair arch rpm given notices text
  for pair in amd64:x86_64 arm64:aarch64; do
    arch=${pair%:*} rpm=dist/$name-1.${pair#*:}.rpm given=CNI_BINARY_${arch^^}
    [[ $(rpm --dbpath "$PWD/rpmdb" -qp --qf '%{ARCH}' "$rpm") == "${pair#*:}" ]] || fail "$rpm is for another machine"
    mkdir -p "unpacked/$arch"/{deb,rpm,tar/usr}
    dpkg-deb -x "dist/cni-installer_${version}_$arch.deb" "unpacked/$arch/deb"
    rpm2archive - <"$rpm" | tar -C "unpacked/$arch/rpm" -xz
    tar -C "unpacked/$arch/tar/usr" -xzf "dist/$name-linux-$arch.tar.gz"
    for text in deb rpm tar; do cmp "unpacked/$arch/$text/usr/bin/cni-installer" "${!given}"; done

    notices=unpacked/$arch/deb/usr/share/doc/cni-installer
    diff -r "$notices" "unpacked/$arch/rpm/usr/share/licenses/cni-installer"
    diff -r -x config.toml "$notices" "unpacked/$arch/tar/usr/share/doc/cni-installer"
    grep -q 'Rust Standard Library' "$notices/third-party-rust.html"
    for text in '^tokio ' '^--- aws-lc/LICENSE' '^glibc 2\.' 'GNU LESSER GENERAL PUBLIC LICENSE' third-party-plugins; do
      grep -q "$text" "$notices/third-party.txt" || fail "the notices for $arch lack $text"
    done
  done
}

the_sbom_names_what_is_linked_and_bundled() {
  local prefix
  # Through syft, as a scanner would read it.
  SYFT_CHECK_FOR_APP_UPDATE=false syft convert --quiet "dist/$name-linux-amd64.cdx.json" --output purls >components
  for prefix in cargo/tokio@ cargo/aws-lc-sys@ deb/debian/glibc@ generic/rust-std@ golang/stdlib@ \
    github/containernetworking/plugins@ github/flannel-io/cni-plugin@; do
    grep -q "^pkg:$prefix" components || fail "the SBOM lacks $prefix"
  done
  ! grep -E 'cargo/(clap_mangen|proptest|syn)@' components || fail "the SBOM names a crate that is not in the binary"
  grep -q 'd2g/dhcp4client' components || fail "the SBOM lacks a module of dhcp"
  ! grep 'd2g/dhcp4client' "dist/$name-minimal-linux-amd64.cdx.json" || fail "the minimal image's SBOM names a module of dhcp"
}
