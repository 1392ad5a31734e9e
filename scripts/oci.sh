# shellcheck shell=bash
# Writes images in the OCI layout: a folder of files named by their digests, which crane and skopeo can push.
# Each function that adds a file prints its descriptor, the JSON by which another file refers to it.
: "${work:?}"

# Usage: add_blob LAYOUT MEDIA-TYPE <CONTENT
add_blob() {
  local file sha256
  mkdir -p "$1/blobs/sha256"
  file=$(mktemp -p "$work")
  cat >"$file"
  sha256=$(digest "$file")
  jq -nc --arg type "application/vnd.oci.image.$2" --arg digest "sha256:$sha256" --argjson size "$(stat -c %s "$file")" \
    '{mediaType: $type, digest: $digest, size: $size}'
  chmod 644 "$file"
  mv "$file" "$1/blobs/sha256/$sha256"
}

# Usage: add_image LAYOUT ARCH TREE... Each tree becomes a layer.
add_image() {
  local layout=$1 arch=$2 tree layers='' contents=() config
  for tree in "${@:3}"; do
    stable_tar -C "$tree" -f "$work/layer.tar" usr
    contents+=("sha256:$(digest "$work/layer.tar")")
    layers+=$(gzip -n <"$work/layer.tar" | add_blob "$layout" layer.v1.tar+gzip)
  done
  config=$(
    jq -c --arg arch "$arch" '{
      created: (env.SOURCE_DATE_EPOCH | tonumber | todate), architecture: $arch, os: "linux", config: .,
      rootfs: {type: "layers", diff_ids: $ARGS.positional}
    }' "${repo:?}/packaging/image.json" --args "${contents[@]}" | add_blob "$layout" config.v1+json
  )
  jq -sc --argjson config "$config" \
    '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", config: $config, layers: .}' <<<"$layers" |
    add_blob "$layout" manifest.v1+json | jq -c --arg arch "$arch" '.platform = {architecture: $arch, os: "linux"}'
}

# Usage: finish_layout LAYOUT TAG <IMAGE-DESCRIPTORS. Joins the images under one tag, and prints its digest.
finish_layout() {
  local index
  index=$(
    jq -sc --arg version "${version:?}" --arg revision "$(last_commit %H)" '{
      schemaVersion: 2, mediaType: "application/vnd.oci.image.index.v1+json", manifests: .,
      annotations: {"org.opencontainers.image.version": $version, "org.opencontainers.image.revision": $revision}
    }' | add_blob "$1" index.v1+json
  )
  jq -c --arg tag "$2" '{schemaVersion: 2, manifests: [.annotations = {"org.opencontainers.image.ref.name": $tag}]}' \
    <<<"$index" >"$1/index.json"
  echo '{"imageLayoutVersion":"1.0.0"}' >"$1/oci-layout"
  jq -r .digest <<<"$index"
}
