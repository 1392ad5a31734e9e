# shellcheck shell=bash disable=SC2034 # main.sh runs the steps.
# Rollouts, on nodes that can be rebooted, with traffic between them.
steps=(
  three_nodes_join
  the_released_manifests_work_with_the_new_image
  a_rolling_upgrade_passes_the_trial_and_loses_no_ping
  # Each of these starts from three healthy nodes that run `flannel` with the new plugins, and leaves them so.
  a_bad_conflist_stops_at_the_first_node_and_keeps_a_new_one_out
  an_mtu_of_9000_and_then_a_lost_default_route_stop_at_the_first_node
  broken_settings_stop_at_the_first_node
  a_changed_port_stops_at_the_first_node
  an_mtu_of_9000_for_flanneld_stops_at_the_first_node
  a_node_that_is_off_holds_no_other
  a_node_that_rejoins_with_a_new_range_shows_the_condition
  # This one leaves `overlays/live-reload`.
  under_live_reload_every_node_refuses_a_bad_conflist
)
