# shellcheck shell=bash disable=SC2034 # main.sh runs the steps.
# The chart: what it renders, and then a release on two nodes.
residents=(node-1 node-2)
steps=(
  the_chart_is_valid
  the_chart_agrees_with_the_kustomize_manifests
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
)
