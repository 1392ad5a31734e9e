# shellcheck shell=bash
# What the packaging and release scripts share.

repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "$repo/Cargo.toml")
# shellcheck disable=SC2034 # The scripts use it.
released_architectures=(amd64 arm64)
# A failure inside $(...) must end the script too.
shopt -s inherit_errexit
umask 022

# Usage: die WHAT [ADVICE]...
die() {
  echo "error: $1" >&2
  (($# == 1)) || printf '  %s\n' "${@:2}" >&2
  exit 1
}

# Prints the comment at the top of the running script, and ends it.
usage() {
  sed -n '1d; /^#/!q; s/^# \?//p' "$0" >&2
  exit 2
}

# Usage: need PROGRAM...
need() {
  local program
  for program; do
    command -v "$program" >/dev/null || die "$program is not installed" "docs/building.md says where it comes from"
  done
}

# Sets `work` to a folder that goes when the script ends.
make_work_dir() {
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
}

last_commit() { git -C "$repo" log -1 --format="$1" 2>/dev/null; }

export_source_date() {
  SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(last_commit %ct || date +%s)}
  export SOURCE_DATE_EPOCH
}

# Usage: digest FILE
digest() { sha256sum <"$1" | cut -c-64; }

# Usage: stable_tar TAR-OPTION... Writes an archive whose bytes do not depend on who made it, or when.
stable_tar() { tar -c --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" "$@"; }

# Prints the path of a build that runs here and has the `generate` command.
host_binary() {
  local binary=${CNI_HOST_BINARY:-}
  if [[ -z $binary ]]; then
    binary=$(cd "$repo" && cargo build --locked >&2 && realpath "${CARGO_TARGET_DIR:-target}/debug/cni-installer")
  fi
  [[ $("$binary" --version) == *" $version" ]] || die "$binary is not version $version"
  realpath "$binary"
}

# Usage: default_version PROJECT. The upstream release that the manifests name.
default_version() {
  sed -n "s/^$1-version = \"\(.*\)\"/\1/p" "$repo/manifests/kubernetes/flannel/config.toml" | grep .
}

# Usage: machine_of BINARY. Prints its architecture as Debian, RPM and Rust name it.
machine_of() {
  case $(od -An -tx1 -j18 -N2 "$1" | tr -d ' ') in
    3e00) echo amd64 x86_64 x86_64-unknown-linux-gnu ;;
    b700) echo arm64 aarch64 aarch64-unknown-linux-gnu ;;
    2800) echo armhf armv7hl armv7-unknown-linux-gnueabihf ;;
    1500) echo ppc64el ppc64le powerpc64le-unknown-linux-gnu ;;
    f300) echo riscv64 riscv64 riscv64gc-unknown-linux-gnu ;;
    0016) echo s390x s390x s390x-unknown-linux-gnu ;;
    *) die "$1 is not a Linux binary of a known architecture" ;;
  esac
}
