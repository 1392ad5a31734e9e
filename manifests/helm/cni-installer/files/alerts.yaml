# Alert rules for `cni-installer watch --listen`. They assume a scrape job named cni-installer.
groups:
  - name: cni-installer
    rules:
      - alert: CniInstallerDown
        expr: up{job="cni-installer"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nothing guards the CNI files on {{ $labels.instance }}"
      - alert: CniFilesDamaged
        expr: cni_installer_in_sync == 0 and cni_installer_contested_files == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "CNI files on {{ $labels.instance }} are wrong and cannot be repaired; see /readyz and the log"
      - alert: CniConfigShadowed
        expr: cni_installer_shadowed == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "New pods on {{ $labels.instance }} join another network; run cni-installer doctor"
      - alert: CniFileContested
        expr: cni_installer_contested_files > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Another program keeps reverting CNI files on {{ $labels.instance }}; run cni-installer status"
      - alert: CniInstallerStalled
        expr: time() - cni_installer_last_success_timestamp_seconds > 1800 and cni_installer_in_sync == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The watcher on {{ $labels.instance }} has not finished a look for half an hour"
      - alert: CniSettingsRejected
        expr: cni_installer_settings_rejected == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The latest settings are not applied on {{ $labels.instance }}"
      # CniSettingsRejected misses a config that was installed with --force, and does not say why.
      - alert: CniTrialFailed
        expr: cni_installer_trial{verdict="failed"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The latest network config gave a trial pod no network on {{ $labels.instance }}; see the log"
      # Every code that `doctor` calls an error, but those that CniConfigShadowed and CniNodeTrafficLost have.
      - alert: CniPodNetworkBroken
        expr: >-
          cni_installer_findings{code!~"shadowed-config|unfinished-run|contested|drift|empty-state-file|no-cni-version|leases-low|pods-on-other-network|plugin-hidden|plugin-advisory|fallback-config|peer-unreachable|peer-route-missing|path-mtu"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.instance }} fail or lose traffic ({{ $labels.code }}); run cni-installer doctor"
      # One alert for the cluster, since a node that is cut off is reported by itself and by up to ten others.
      # It yields to the causes for which CniPodNetworkBroken fires.
      - alert: CniNodeTrafficLost
        expr: >-
          count by (cluster, job) (sum without (code) (cni_installer_findings{code=~"peer-unreachable|peer-route-missing|path-mtu"}) > 0)
          unless on (cluster, job) cni_installer_findings{code=~"tunnel-down|tunnel-range|forwarding-off|mtu-too-large"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes lose pods' traffic to others; run cni-installer doctor on the one with the fewest reachable cni_installer_peers"
      - alert: CniPodNetworkAtRisk
        expr: cni_installer_findings{code=~"empty-state-file|no-cni-version|leases-low|pods-on-other-network|plugin-hidden"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The pod network on {{ $labels.instance }} needs attention ({{ $labels.code }}); run cni-installer doctor"
      - alert: CniPluginAdvisory
        expr: cni_installer_findings{code="plugin-advisory"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "A CNI plugin on {{ $labels.instance }} has a known vulnerability; upgrade the plugins"
      - alert: CniDownloadsFailing
        expr: increase(cni_installer_download_failures_total[30m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot get a CNI release from a mirror"
      - alert: CniDriftRecurring
        expr: sum without (kind) (increase(cni_installer_repairs_total[6h])) > 50
        labels: {severity: info}
        annotations:
          summary: "Something keeps changing CNI files on {{ $labels.instance }}, too slowly to count as a contest"
      - alert: CniInstallerPolling
        expr: cni_installer_polling == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "inotify is exhausted on {{ $labels.instance }}, so repairs wait for the next resync"
