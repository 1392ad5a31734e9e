# shellcheck shell=bash
# The trial, from within the unit's sandbox.
: "${root:?}" "${here:?}" "${unit:?}" "${conflist:?}" "${settings:?}"

verdict_is() {
  local report
  report=$(inside cni-installer status --output json) || true
  json_holds ".trial == \"$1\"" <<<"$report" && return
  echo "$report" >&2
  return 1
}

# Usage: reload_with JQ-FILTER. Declares the test's config as the filter changes it.
reload_with() {
  jq "$1" "$here/test.conflist" >"$root/etc/cni-installer/next"
  mv "$root/etc/cni-installer"/{next,test.conflist}
  inside systemctl reload "$unit"
}

restore_the_config() {
  cp "$here/test.conflist" "$root/etc/cni-installer/next"
  mv "$root/etc/cni-installer"/{next,test.conflist}
  inside systemctl reload "$unit"
  await "the first config" is_at v1.3.0
  await "the status line" status_says 'guarding generation'
}

the_trial_passes_at_the_start() {
  verdict_is passed || fail "the trial did not pass"
  [[ $(inside ip -o link | wc -l) == 1 && ! -e $root/var/lib/cni ]] || fail "the trial left a link or a lease"
}

a_bad_config_is_refused_at_a_reload_and_the_old_one_stays() {
  local pid
  pid=$(main_pid)
  reload_with '.plugins[0].mtu = 70000'
  await "the refusal" status_says 'gave a trial pod no network'
  await "the plugin's words, which only the log has" logged 'ADD failed in entry 1 (bridge)' 'invalid argument'
  cmp "$here/test.conflist" "$conflist"
  expect MainPID "$pid"
  restore_the_config
}

is_published() { [[ $(jq -S . "$conflist") == "$(jq -S . "$root/etc/cni-installer/test.conflist")" ]]; }

# The plugins inherit the unit's capabilities and filters, and a denial there would read as the config's fault.
working_configs_pass_within_the_units_limits() {
  local change tool
  # The machine has our /usr, where iptables is a link into /etc.
  mkdir -p "$root/etc/alternatives"
  for tool in iptables ip6tables; do ln -s "/usr/sbin/$tool-nft" "$root/etc/alternatives/$tool"; done
  inside ip link add uplink up type veth peer name uplink-peer
  # These configs each work, but some give pods less than the one before.
  echo 'refuse-regressions = false' >>"$settings"
  for change in \
    '.plugins[0] += {isDefaultGateway: true, hairpinMode: true, ipMasq: true}' \
    '.plugins[0] += {isGateway: true, ipam: {type: "host-local", ranges: [[{subnet: "10.244.0.0/24"}], [{subnet: "fd00::/64"}]]}}' \
    '.plugins[0].type = "ptp"' \
    '.plugins[0] += {type: "macvlan", master: "uplink"}' \
    '.plugins += [{type: "tuning", sysctl: {"net.ipv4.conf.eth0.arp_notify": "1"}}, {type: "firewall"}, {type: "bandwidth"}]'; do
    reload_with "$change"
    await "the publication of $change" is_published
    await "the verdict on $change" verdict_is passed
    inside cni-installer status --output json | json_holds 'all(.trial_remarks[]; test("firewall|iptables") | not)'
  done
  restore_the_config
  sed -i '/^refuse-regressions/d' "$settings"
  inside systemctl reload "$unit"
}
