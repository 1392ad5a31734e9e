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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests build the latest release from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - name: Prepare the runner, whose kernel the tests use
        run: |
          # Ubuntu denies an ordinary user the namespaces of a trial.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          # A container cannot load modules, and nothing asks the kernel for br_netfilter.
          sudo modprobe -a br_netfilter loop overlay vxlan
          # The builds, the lab and three clusters need the room.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # The tests expect Debian 12's plugins, containerd and systemd, so they run in a container.
      # They make namespaces, cgroups and loop devices, leave orphans to be reaped, and keep overlays in the two tmp dirs.
      - name: Run .ci/run on Debian
        run: >-
          docker run --rm --init --privileged --cgroupns=host --volume /dev:/dev --volume /tmp --volume /var/tmp
          --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro" --volume "$PWD:/checkout:ro" --volume /build
          --env CNI_FETCH_ADVISORIES=1 rust:1.95-bookworm
          sh -ec 'cp -r /checkout/. /build && cd /build && rustup component add clippy rustfmt && .ci/run'
