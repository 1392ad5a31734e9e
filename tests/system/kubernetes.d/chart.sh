# shellcheck shell=bash
# The shipped chart: what it renders, and a release in which only the images and the sources differ.
: "${repo:?}" "${here:?}"
chart=$repo/manifests/helm/cni-installer

# Kubernetes objects in YAML, of any kind, as one JSON list.
as_json() {
  kubectl patch --local -f - --type merge -p '{}' -o json | jq -s .
}

# rendered HELM-FLAG...
rendered() {
  helm template cni-installer "$chart" --namespace kube-flannel "$@" | as_json
}

# of_kind KIND FILTER <OBJECTS
of_kind() {
  jq -erS --arg kind "$1" ".[] | select(.kind == \$kind) | $2"
}

# The DaemonSet's spec among these objects, in the terms of pod.jq.
described() {
  jq -eS -f "$here/pod.jq"
}

# use_release VERSION: writes the values that every release of the test has.
use_release() {
  jq -n --arg version "$1" --arg plugins "$(archive_digest "$1")" --arg flannel "$(cat flannel.sha256)" '{
    image: {repository: "localhost/cni-installer", tag: $version},
    settings: {"plugins-version": $version, "plugins-sha256": [$plugins], "flannel-sha256": [$flannel]},
    flanneld: {image: {repository: "localhost/stand-in-flannel", tag: "test"}},
    rollout: {minReadySeconds: 0}}' >values.json
}

# release install|upgrade HELM-FLAG...
release() {
  helm "$1" cni-installer "$chart" --namespace kube-flannel --values values.json "${@:2}"
}

# bump_the_chart: a copy with another version, in `bumped`.
bump_the_chart() {
  rm -rf bumped
  cp -r "$chart" bumped
  sed -i 's/^version: .*/version: 99.0.0+build/' bumped/Chart.yaml
}
