# shellcheck shell=bash source-path=SCRIPTDIR
# The first process of a suite's namespaces. Each scenario starts from the cluster that the one before it left.
set -euo pipefail
: "${suite:?}" "${repo:?}" "${lab:?}" "${work:?}" "${cgroup:?}" "${binary:?}" "${flannel_plugin:?}"
[[ $$ == 1 ]] || { echo "error: run tests/system/kubernetes, which makes the namespaces" >&2 && exit 1; }
here=$repo/tests/system/kubernetes.d

source "$here/../lib.sh"
source "$here/checks.sh"
source "$here/cgroups.sh"
source "$here/sandbox.sh"
source "$here/images.sh"
source "$here/cluster.sh"
source "$here/machines.sh"
source "$here/manifests.sh"
source "$here/chart.sh"
source "$here/node.sh"
source "$here/fleet.sh"
steps=()
for file in "$here"/scenarios/*.sh "$suite"; do
  # shellcheck source=/dev/null
  source "$file"
done

cd "$work"
mkdir logs
patience=120
report_failed_commands
trap '(($? == 0)) || diagnose >&2' EXIT
oom_kills_before=$(oom_kills)

for step in isolate_the_machine get_the_images start_the_control_plane "${steps[@]}"; do
  echo "# ${step//_/ } (at $SECONDS s)"
  "$step"
done
equal "nothing was OOM-killed" "$oom_kills_before" "$(oom_kills)"
echo "# $passed checks passed in $SECONDS s"
