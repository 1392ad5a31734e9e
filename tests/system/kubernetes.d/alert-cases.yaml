# For `promtool test rules`: one fault between nodes pages once.
rule_files: [../../../manifests/prometheus/alerts.yaml]
tests:
  - name: a node that is cut off, and two that see it
    interval: 1m
    input_series:
      - {series: 'cni_installer_findings{job="cni-installer", instance="a", code="peer-unreachable"}', values: 1x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="a", code="peer-route-missing"}', values: 1x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="b", code="peer-unreachable"}', values: 1x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="c", code="path-mtu"}', values: 1x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="d", code="peer-unreachable"}', values: 0x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="d", code="tunnel-down"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: CniNodeTrafficLost, exp_alerts: []}
      - {eval_time: 10m, alertname: CniPodNetworkBroken, exp_alerts: []}
      - eval_time: 10m
        alertname: CniNodeTrafficLost
        exp_alerts:
          - exp_labels: {job: cni-installer, severity: critical}
            exp_annotations:
              summary: "3 nodes lose pods' traffic to others; run cni-installer doctor on the one with the fewest reachable cni_installer_peers"
  - name: a tunnel that is down, and a node that sees it
    interval: 1m
    input_series:
      - {series: 'cni_installer_findings{job="cni-installer", instance="a", code="tunnel-down"}', values: 1x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="a", code="peer-route-missing"}', values: 1x10}
      - {series: 'cni_installer_findings{job="cni-installer", instance="b", code="peer-unreachable"}', values: 1x10}
    promql_expr_test:
      - eval_time: 10m
        expr: count by (alertname) (ALERTS)
        exp_samples: [{labels: '{alertname="CniPodNetworkBroken"}', value: 1}]
