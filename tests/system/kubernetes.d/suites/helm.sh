# shellcheck shell=bash disable=SC2034 # main.sh runs the steps.
# The chart: what it renders, and then a release on two nodes. Day two follows there, since this suite has time to spare.
residents=(node-1 node-2)
steps=(
  the_chart_is_valid
  the_chart_agrees_with_the_kustomize_manifests
  the_components_fit_every_directory
  every_pod_states_all_its_settings
  a_fault_between_nodes_pages_once
  the_values_take_effect
  only_a_real_change_alters_the_pod
  mistyped_values_are_refused
  two_nodes_join
  helm_installs_beside_flannels_chart
  the_release_guards_the_conflist_and_yields_flannels_plugin
  a_new_version_of_the_chart_restarts_nothing
  helm_upgrades
  a_bad_helm_upgrade_stops_at_one_node_and_is_rolled_back
  helm_rolls_back_to_the_first_revision
  helm_uninstalls_and_leaves_the_network
  helm_installs_with_flanneld_in_the_pod
  helm_drops_the_sidecar
  flannel_runs_with_fewer_privileges
  the_page_shows_the_fleet_and_asks_its_nodes
  the_page_gets_an_original_back_and_holds_a_node
  the_page_shows_a_manual_rollback
  the_page_releases_a_held_node
  the_page_changes_the_mtu
  the_page_goes_back_to_stock_flannel
)
