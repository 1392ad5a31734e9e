# shellcheck shell=bash
# Assertions. The first that fails ends the test.
passed=0

pass() {
  passed=$((passed + 1))
  echo "ok - $1"
}

fail() {
  printf 'not ok - %s\n%s\n' "$1" "$2" >&2
  exit 1
}

# equal WHAT EXPECTED ACTUAL. Two look-ups that both failed are not equal.
equal() {
  [[ -n $2 && $2 == "$3" ]] || fail "$1" "$(diff <(echo "$2") <(echo "$3"))"
  pass "$1"
}

# check WHAT COMMAND...
check() {
  local output
  output=$("${@:2}" 2>&1) || fail "$1" "${*:2}: $output"
  pass "$1"
}

# await WHAT COMMAND...: repeats the command until it succeeds.
await() {
  local output deadline=$((SECONDS + 120))
  until output=$("${@:2}" 2>&1); do
    ((SECONDS < deadline)) || fail "$1" "${*:2}: $output"
    sleep 0.4
  done
  pass "$1"
}

# prints GLOB COMMAND...: whether the command succeeds, with output that matches.
prints() {
  local output
  output=$("${@:2}") || return
  echo "$output"
  # shellcheck disable=SC2053 # It is a pattern.
  [[ $output == $1 ]]
}
