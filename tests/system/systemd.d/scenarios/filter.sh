# shellcheck shell=bash
# The unit's system call filter, as an older systemd would build it.
: "${root:?}" "${here:?}" "${unit:?}" "${bin:?}" "${conflist:?}"

# What this systemd's @system-service allows and that of systemd 239 does not. Whether 239 has statx depends on its build.
newer_calls=(clone3 close_range epoll_pwait2 faccessat2 fchmodat2 futex_waitv io_pgetevents io_uring_enter
  io_uring_register io_uring_setup openat2 pidfd_open pidfd_send_signal rseq statx)

# Usage: installs_and_repairs_without_newer_calls MESSAGE [DIRECTIVE]
installs_and_repairs_without_newer_calls() {
  local drop_in=$root/etc/systemd/system/$unit.d
  mkdir "$drop_in"
  cp "$here/try-newer-calls" "$root/srv"
  printf '%s\n' '[Service]' "SystemCallFilter=~${newer_calls[*]}" ExecStartPre=/srv/try-newer-calls "${2:-}" \
    >"$drop_in/filter.conf"
  inside systemctl daemon-reload
  inside systemctl stop "$unit"
  wipe_node
  inside systemctl start "$unit"
  await "the refusals" logged "clone3: $1" "faccessat2: $1"
  await "the installation" is_at v1.3.0
  verdict_is passed || fail "the trial did not pass"
  rm "$bin/bridge"
  echo '{}' >"$conflist"
  await "the repair" is_at v1.3.0
  expect NRestarts 0
  rm -r "$drop_in"
}

it_runs_under_a_filter_that_knows_no_newer_call() {
  installs_and_repairs_without_newer_calls 'Function not implemented'
}

it_also_runs_when_that_filter_answers_eperm() {
  installs_and_repairs_without_newer_calls 'Operation not permitted' SystemCallErrorNumber=EPERM
}
