# Takes the objects of the chart or of a kustomization, and gives what their DaemonSet does on a node. It leaves out
# only names, labels, the order of lists where that means nothing, and the way in which files reach the pod.

def meaning($name):
  if $name | endswith(".toml") then split("\n") | map(select(test("^(#|$)") | not)) | sort else fromjson end;

def container:
  # The chart spells the directories out. These are the defaults.
  .args -= ["--bin-dir=/opt/cni/bin", "--conf-dir=/etc/cni/net.d", "--state-dir=/var/lib/cni-installer"]
  | .env |= INDEX(.[]?; .name)
  | .volumeMounts |= INDEX(.[]; .name);

def volume($objects; $annotations):
  if .configMap then
    .configMap.name as $name | $objects[] | select(.kind == "ConfigMap" and .metadata.name == $name).data
    | with_entries(.key as $file | .value |= meaning($file))
  elif .downwardAPI then
    .downwardAPI.items
    | map(.path as $file | {($file): $annotations[.fieldRef.fieldPath | split("'")[1]] | meaning($file)}) | add
  else del(.name) end;

. as $objects
| .[] | select(.kind == "DaemonSet").spec
| (.template.metadata.annotations // {}) as $annotations
| del(.selector, .template) + (.template.spec | del(.serviceAccountName))
| .annotations = ($annotations | with_entries(select(.key | test("^(checksum|files.cni-installer)/") | not)))
| .rules = [$objects[] | select(.kind == "ClusterRole").rules[]]
| .namespacedRules = [$objects[] | select(.kind == "Role").rules[]]
| .initContainers |= map(container)
| .containers |= INDEX(.[] | container; .name)
| .volumes |= (map({(.name): volume($objects; $annotations)}) | add)
