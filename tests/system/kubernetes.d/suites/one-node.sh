# shellcheck shell=bash disable=SC2034 # main.sh runs the steps.
# Every directory of the manifests, on one node that shares the test's namespaces, so that its paths are the test's.
steps=(
  this_machine_joins
  a_bare_node_becomes_ready
  deleted_plugins_come_back
  a_new_pod_changes_no_file
  an_upgrade_rolls_out_and_is_undone
  an_upgrade_can_be_tried_on_one_node
  broken_settings_survive_a_reboot
  doctor_predicts_a_stale_config
  doctor_predicts_a_missing_plugin
  the_cleanup_waits_for_pods_and_uninstalls
  the_documented_commands_clear_what_is_left
  the_standalone_guards_beside_stock_flannel
  plugins_only_accepts_another_installers_copy
  the_patch_takes_over_stock_flannel
  flanneld_is_upgraded_after_the_patch
  the_patch_is_undone
  a_plugin_comes_from_an_image
  live_reload_upgrades_with_no_restart
  the_large_cluster_overlay_lifts_the_limits
  a_regression_can_be_allowed_and_an_undo_is_never_one
  only_containers_that_try_have_the_privileges
  a_pod_without_the_privileges_installs_and_says_not_tried
  no_trial_installs_without_a_trial
  a_bare_node_needs_only_the_minimal_image_and_no_sidecar
)
