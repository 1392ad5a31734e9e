# shellcheck shell=bash disable=SC2034 # main.sh runs the steps.
# From the latest release to this one and back, on two nodes.
residents=(node-1 node-2)
steps=(
  build_the_released_image
  two_nodes_join
  the_nodes_get_the_released_image
  kustomize_upgrades_the_release_and_goes_back
  the_nodes_start_afresh
  helm_upgrades_the_release_and_goes_back
)
