name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  digests:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/check-digests

  ci:
    needs: digests
    uses: ./.github/workflows/ci.yml

  # It runs the crates' build scripts, so it can neither publish nor sign.
  build:
    needs: ci
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: git config --global --add safe.directory "$PWD"
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: .ci/install
      - run: printf '%s\n' "$PWD"/target/lab/{conda,tools,release}/bin >>"$GITHUB_PATH"
        shell: bash
      - run: scripts/release --tag "$GITHUB_REF_NAME" --image "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/cni-installer" --to dist
        shell: bash
      - run: scripts/glibc-source dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      # For cosign, which signs as this workflow.
      id-token: write
    defaults:
      run:
        # A login shell has the tools on its PATH.
        shell: bash -leo pipefail {0}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: publish
          create-args: -c conda-forge cosign=3.0 crane kubernetes-helm
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - run: scripts/publish --keyless dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --draft --generate-notes dist/*
