# shellcheck shell=bash
# What every system test shares. The first failure ends a test.
# The virtual machine sources this too, where there is only bash, busybox and jq.

# The seconds after which `await` gives up. A test on a slower machine sets more.
patience=60
passed=0

# Usage: fail WHAT [DETAIL]...
fail() {
  printf '%s\n' "FAIL: $1" "${@:2}" >&2
  exit 1
}

# Usage: ok WHAT
ok() {
  passed=$((passed + 1))
  printf 'ok %3d s  %s\n' "$SECONDS" "$1"
}

# Names the command at which `set -e` ends the test.
report_failed_commands() {
  set -E
  trap 'echo "FAIL: ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND" >&2' ERR
}

# Usage: run_scenarios FUNCTION...
run_scenarios() {
  local scenario
  for scenario; do
    "$scenario"
    ok "${scenario//_/ }"
  done
}

# Usage: await WHAT COMMAND...
# Repeats the command, in a subshell, until it succeeds. Its last output is shown if it never does.
# It asks less often after the first tries, since four suites that run kubectl all the time would take both cores.
await() {
  local output tries=0 deadline=$((SECONDS + patience))
  until output=$("${@:2}" 2>&1); do
    ((SECONDS < deadline)) || fail "gave up waiting: $1" "${*:2}: $output"
    if ((++tries < 4)); then sleep 0.2; else sleep 1; fi
  done
}

# Usage: stop_cleanly PID. The child must still be running, and must answer SIGTERM with status 0.
stop_cleanly() {
  kill "$1" || fail "process $1 had ended before it was stopped"
  wait "$1"
}

# Usage: json_holds FILTER [JQ-OPTION]... <JSON
# Unlike a plain `jq -e` in jq 1.6, it fails on empty input.
json_holds() {
  jq -en "${@:2}" "input | ($1)" >/dev/null
}

need_root() {
  ((EUID == 0)) || fail "this test needs root"
}

# Usage: need_tools PROGRAM...
need_tools() {
  local tool
  for tool; do
    command -v "$tool" >/dev/null || fail "$tool is missing; run .ci/install"
  done
}

# Usage: need_files PATH...
need_files() {
  local path
  for path; do
    [[ -e $path ]] || fail "$path is missing; run .ci/install"
  done
}

# build_image ARGUMENT...: `buildah build`. For each step buildah copies itself into memory and seals the copy, which the
# kernel refuses while it happens to hold one of those pages. Only that failure is tried again.
build_image() {
  local output attempt
  for attempt in 1 2 3; do
    output=$(buildah build "$@" 2>&1) && echo "$output" && return
    [[ $output == *"sealing memfd copy"* ]] || break
  done
  echo "$output"$'\n'"buildah failed in attempt $attempt" >&2
  return 1
}
