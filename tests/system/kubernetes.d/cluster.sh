# shellcheck shell=bash
# A real control plane.
: "${work:?}" "${host_ip:?}"

start_the_control_plane() {
  local token ca=$work/pki/apiserver.crt
  export KUBECONFIG=$work/kubeconfig
  mkdir pki
  install -D "${here:?}/stand-ins/publish-lease" leases/cgi-bin/publish
  touch leases/published
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >pki/tokens.csv
  openssl genrsa -out pki/accounts.key 2048 2>/dev/null

  daemon busybox httpd -f -p "$host_ip:8001" -h leases
  daemon etcd --data-dir /run/etcd
  # Privileged pods are allowed, as kubeadm has it, for `kubectl debug --profile=sysadmin`.
  daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir pki --secure-port 443 --allow-privileged \
    --advertise-address "$host_ip" --service-cluster-ip-range 10.96.0.0/16 \
    --token-auth-file pki/tokens.csv --authorization-mode RBAC --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file pki/accounts.key --service-account-signing-key-file pki/accounts.key

  eventually "the API server is ready" curl -fsS --cacert "$ca" -H "Authorization: Bearer $token" "https://$host_ip/readyz"
  {
    kubectl config set-cluster test --server "https://$host_ip" --certificate-authority "$ca"
    kubectl config set-credentials admin --token "$token"
    kubectl config set-context test --cluster test --user admin
    kubectl config use-context test
  } >/dev/null
  daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --root-ca-file "$ca" --service-account-private-key-file pki/accounts.key \
    --allocate-node-cidrs --cluster-cidr 10.244.0.0/16 --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
  daemon kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
  eventually "the controllers run" kubectl get serviceaccount default
}

diagnose() {
  local namespace name
  trap - ERR
  set +e
  tail -n 8 "$work"/logs/*.log | cut -c -400
  ls -la "$work"/node*/{opt/cni/bin,etc/cni/net.d} /run/flannel
  echo "OOM kills since boot: $(oom_kills)"
  [[ -f $work/kubeconfig ]] && kubectl --request-timeout 5s get nodes,daemonsets,pods -A -o wide || return
  kubectl get events -A --sort-by .metadata.resourceVersion | tail -n 25 | cut -c -400
  kubectl get pods -A --no-headers | while read -r namespace name _; do
    kubectl -n "$namespace" logs "$name" --all-containers --prefix --ignore-errors --tail 25
  done
}
