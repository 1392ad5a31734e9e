name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      # The system tests make namespaces, mounts and cgroups, and keep their overlays on a real filesystem.
      options: --privileged --cgroupns=host --volume /var/tmp
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests build the earlier releases from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: git config --global --add safe.directory "$PWD"
      - run: rustup component add clippy rustfmt
      - run: .ci/run
        env:
          CNI_FETCH_ADVISORIES: "1"
