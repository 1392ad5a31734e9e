# shellcheck shell=bash source-path=SCRIPTDIR
# Runs in a mount namespace of its own. Each scenario starts from the node that the one before it left.
set -euo pipefail
: "${repo:?}" "${lab:?}" "${CNI_BINARY:?}"
here=$repo/tests/system/systemd.d
cd "$repo"

source "$here/../lib.sh"
[[ ! /proc/$$/ns/mnt -ef /proc/$PPID/ns/mnt ]] || fail "run tests/system/systemd, which makes the namespace"
work=$(mktemp -d --tmpdir cni-systemd-XXXXXX)
mount -t tmpfs tmpfs "$work"
source "$here/machine.sh"
unit=cni-installer.service
bin=$root/opt/cni/bin
conflist=$root/etc/cni/net.d/10-test.conflist
settings=$root/etc/cni-installer/config.toml

source "$here/checks.sh"
source "$here/node.sh"
source "$here/scenarios/packages.sh"
source "$here/scenarios/upgrade.sh"
source "$here/scenarios/rpm.sh"
source "$here/scenarios/boots.sh"
source "$here/scenarios/repairs.sh"
source "$here/scenarios/signals.sh"
source "$here/scenarios/trial.sh"
source "$here/scenarios/filter.sh"

clean_up() {
  local status=$?
  if ((status != 0)); then
    tail -n 20 "$work/console" >&2 || true
    [[ -z $init ]] || inside journalctl --no-pager -n 60 >&2 || true
  fi
  remove_machine
  umount --lazy "$work"
  rmdir "$work"
}
trap clean_up EXIT
report_failed_commands

scenarios=(
  the_tarball_matches_its_checksum_and_holds_the_binary_and_the_unit
  installing_the_package_starts_nothing
  the_unit_is_valid_and_hardened
  every_key_in_the_example_settings_is_known
  bad_settings_on_a_new_node_fail_the_unit_for_good
  a_node_with_none_of_the_directories_is_ready_before_the_kubelet
  the_trial_passes_at_the_start
  the_unit_turns_the_peer_check_on
  drift_is_repaired_with_the_mirror_down
  a_bin_dir_recreated_by_another_user_is_filled_again
  deleted_parent_directories_are_made_again
  a_reload_applies_changed_settings
  a_reload_ends_a_rollback
  a_bad_config_is_refused_at_a_reload_and_the_old_one_stays
  working_configs_pass_within_the_units_limits
  a_killed_service_is_restarted
  a_hung_service_is_restarted_and_an_idle_one_is_not
  it_runs_under_a_filter_that_knows_no_newer_call
  it_also_runs_when_that_filter_answers_eperm
  a_reboot_with_broken_settings_and_no_mirror_repairs_to_the_record
  a_service_that_keeps_failing_does_not_hold_up_the_boot
  a_new_node_boots_with_the_mirror_silent
  a_new_node_boots_with_the_mirror_down_and_installs_when_it_is_back
  an_upgrade_of_the_package_restarts_the_service_and_keeps_the_settings
  stopping_and_purging_leave_the_network_in_place
  an_upgrade_from_0_3_0_under_a_running_service_keeps_the_node_as_it_is
  installing_the_rpm_needs_only_a_shell_and_starts_nothing
  an_upgrade_of_the_rpm_restarts_the_service_and_keeps_the_settings
  removing_the_rpm_stops_the_service_and_leaves_the_network_in_place
  the_tarball_runs_the_service_with_a_drop_in_for_a_bin_dir_under_home
)
prepare
run_scenarios "${scenarios[@]}"
