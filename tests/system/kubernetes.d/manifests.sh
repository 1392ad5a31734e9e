# shellcheck shell=bash
# A copy of the shipped manifests in which only the images and the sources differ.
: "${repo:?}" "${mirror:?}"
shipped=$repo/manifests/kubernetes

# use_image TAG
use_image() {
  [[ -d manifests ]] || cp -r "$shipped" manifests
  {
    sed "s|newName: .*|newName: localhost/cni-installer|; s|newTag: .*|newTag: $1|" \
      "$shipped/components/image/kustomization.yaml"
    echo "  - {name: ghcr.io/flannel-io/flannel, newName: localhost/stand-in-flannel, newTag: test}"
    echo "  - {name: registry.k8s.io/pause, newName: localhost/stand-in-pause, newTag: test}"
  } >manifests/components/image/kustomization.yaml
}

# use_plugins BASE VERSION. The lab's archives are repacked, so the catalog's digests do not fit them.
use_plugins() {
  {
    sed "s|^plugins-version = .*|plugins-version = \"$2\"|" "$shipped/$1/config.toml"
    echo "plugins-sha256 = [\"$(archive_digest "$2")\"]"
    echo "flannel-sha256 = [\"$(cat flannel.sha256)\"]"
  } >"manifests/$1/config.toml"
}

# use_mirror BASE: without it the bundle is the only source within reach.
use_mirror() {
  echo "mirror = [\"$mirror\"]" >>"manifests/$1/config.toml"
}

# use_plugin_image RELEASE, in the example. The nodes know the stand-ins by tag only.
use_plugin_image() {
  sed "s|newName: .*|newName: localhost/stand-in-plugin-$1|; s|digest: sha256:.*|newTag: test|" \
    "$shipped/examples/plugin-image/kustomization.yaml" >manifests/examples/plugin-image/kustomization.yaml
}

apply() {
  kubectl apply -k "manifests/$1" >/dev/null
}

# remove_daemonset NAMESPACE NAME
remove_daemonset() {
  kubectl -n "$1" delete daemonset "$2" --wait=false >/dev/null
  eventually "the pod of $2 is gone" prints "" kubectl -n "$1" get pods -o name
}
