# shellcheck shell=bash
# Assertions that each report a line of their own.

# equal WHAT EXPECTED ACTUAL. Two look-ups that both failed are not equal.
equal() {
  [[ -n $2 && $2 == "$3" ]] || fail "$1" "$(diff <(echo "$2") <(echo "$3"))"
  ok "$1"
}

# check WHAT COMMAND...
check() {
  local output
  output=$("${@:2}" 2>&1) || fail "$1" "${*:2}: $output"
  ok "$1"
}

# eventually WHAT COMMAND...: repeats the command until it succeeds.
eventually() {
  await "$@"
  ok "$1"
}

# prints GLOB COMMAND...: whether the command succeeds, with output that matches.
prints() {
  local output
  output=$("${@:2}") || return
  echo "$output"
  # shellcheck disable=SC2053 # It is a pattern.
  [[ $output == $1 ]]
}
