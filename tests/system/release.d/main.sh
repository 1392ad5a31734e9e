# shellcheck shell=bash source-path=SCRIPTDIR
# Runs in namespaces of its own. Each scenario uses what the ones before it made.
set -euo pipefail
: "${repo:?}" "${lab:?}" "${work:?}" "${binary:?}"
here=$repo/tests/system/release.d
source "$here/../lib.sh"
(($$ == 1)) || fail "run tests/system/release, which makes the namespaces"

version=$("$binary" --version)
version=${version##* }
name=cni-installer-$version
mirror=http://127.0.0.1:8080
registry=127.0.0.1:5000
image=$registry/test/cni-installer

source "$here/machine.sh"
source "$here/files.sh"
source "$here/images.sh"

report_failed_commands
isolate_the_machine
serve_releases
serve_a_registry
run_scenarios \
  a_release_with_a_mistake_is_refused_and_leaves_nothing \
  one_command_makes_every_file \
  each_package_holds_its_binary_and_the_notices \
  the_sbom_names_what_is_linked_and_bundled \
  a_changed_release_is_not_published \
  the_release_is_pushed_and_its_signatures_verify_with_its_key_only \
  the_manifest_and_the_chart_name_the_pushed_image \
  each_architecture_gets_its_own_binary_and_plugins \
  the_minimal_image_takes_at_most_20_mb \
  each_image_has_the_notices_of_its_own_plugins \
  the_images_equal_the_dockerfiles \
  each_image_installs_what_it_holds_with_no_mirror
