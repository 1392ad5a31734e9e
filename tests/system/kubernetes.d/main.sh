# shellcheck shell=bash source-path=SCRIPTDIR
# The first process of the test's namespaces. Each scenario starts from the node that the one before it left.
set -euo pipefail
: "${repo:?}" "${lab:?}" "${work:?}" "${cgroup:?}" "${binary:?}" "${flannel_plugin:?}"
[[ $$ == 1 ]] || { echo "error: run tests/system/kubernetes, which makes the namespaces" >&2 && exit 1; }
here=$repo/tests/system/kubernetes.d

source "$here/../lib.sh"
source "$here/checks.sh"
source "$here/sandbox.sh"
source "$here/images.sh"
source "$here/cluster.sh"
source "$here/manifests.sh"
source "$here/node.sh"
source "$here/scenarios/flannel.sh"
source "$here/scenarios/rollouts.sh"
source "$here/scenarios/doctor.sh"
source "$here/scenarios/variants.sh"

cd "$work"
mkdir logs
patience=120
report_failed_commands
trap '(($? == 0)) || diagnose >&2' EXIT
oom_kills_before=$(oom_kills)

for step in \
  isolate_the_machine \
  build_the_images \
  start_the_cluster \
  a_bare_node_becomes_ready \
  deleted_plugins_come_back \
  a_new_pod_changes_no_file \
  an_upgrade_rolls_out_and_is_undone \
  an_upgrade_can_be_tried_on_one_node \
  broken_settings_survive_a_reboot \
  doctor_predicts_a_stale_config \
  doctor_predicts_a_missing_plugin \
  the_cleanup_waits_for_pods_and_uninstalls \
  the_standalone_guards_beside_stock_flannel \
  the_patch_takes_over_stock_flannel \
  live_reload_upgrades_with_no_restart \
  the_large_cluster_overlay_lifts_the_limits; do
  echo "# ${step//_/ } (at $SECONDS s)"
  "$step"
done
equal "nothing was OOM-killed" "$oom_kills_before" "$(oom_kills)"
echo "# $passed checks passed in $SECONDS s"
