# shellcheck shell=bash
# Reloads, and restarts after a kill or a hang.
: "${root:?}" "${unit:?}" "${bin:?}"

a_reload_applies_changed_settings() {
  local pid
  pid=$(main_pid)
  inside systemctl start mirror.service
  declare_version v1.3.0 'prune = true'
  inside systemctl reload "$unit"
  await "the upgrade" is_at v1.3.0
  await "the reload" logged SIGHUP 'the settings are applied'
  expect MainPID "$pid"
}

# Saving the settings would have been enough above. Here nothing but the reload can cause the change.
a_reload_ends_a_rollback() {
  inside cni-installer rollback >/dev/null 2>&1
  await "the rollback" is_at v1.1.1
  inside systemctl reload "$unit"
  await "the upgrade" is_at v1.3.0
}

a_killed_service_is_restarted() {
  local pid
  pid=$(main_pid)
  inside systemctl kill --kill-who=main -s KILL "$unit"
  await "the kill" logged 'code=killed, status=9/KILL'
  rm "$bin/bridge"
  await "the restart" runs_in_place_of "$pid"
  await "the repair" is_at v1.3.0
  expect NRestarts 1
}

has_fed_the_watchdog_for() {
  local fed
  fed=$(microseconds_between ActiveEnterTimestampMonotonic WatchdogTimestampMonotonic) && ((fed > $1 * 1000000))
}

a_hung_service_is_restarted_and_an_idle_one_is_not() {
  local pid drop_in=$root/etc/systemd/system/$unit.d
  expect WatchdogUSec 30s
  mkdir "$drop_in"
  printf '[Service]\nWatchdogSec=4\nLimitCORE=0\n' >"$drop_in/watchdog.conf"
  inside systemctl daemon-reload
  inside systemctl restart "$unit"
  pid=$(main_pid)
  await "a whole watchdog period" has_fed_the_watchdog_for 4
  expect MainPID "$pid"
  pause_service
  await "the restart" runs_in_place_of "$pid"
  await "the reason" logged "Failed with result 'watchdog'"
  rm -r "$drop_in"
}

the_unit_turns_the_peer_check_on() {
  await "a word on the other nodes" logged "other nodes are not checked"
}
