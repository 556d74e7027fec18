rule_files: [alerts.yml]

tests:
  - name: users' mistakes and a rare fault raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="gauntlet"}', values: 1+0x30}
      - {series: 'gauntlet_requests_total{server="gateway", code="InvalidArgument"}', values: 0+100x30}
      - {series: 'gauntlet_requests_total{server="gateway", code="503"}', values: 0+1x30}
      - {series: 'gauntlet_requests_total{server="gateway", code="429"}', values: 0+1x30}
      - {series: 'gauntlet_replicas{state="failing"}', values: 0+0x30}
      - {series: gauntlet_replica_restarts_total, values: 1+0x30}
      - {series: 'gauntlet_stage_attempts_total{stage="validate", outcome="submission fault"}', values: 0+9x30}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 30m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="gauntlet"}', values: 0+0x30}
      - {series: 'gauntlet_requests_total{server="gateway", code="Ok"}', values: 0+100x30}
      - {series: 'gauntlet_requests_total{server="gateway", code="Unavailable"}', values: 0+10x30}
      - {series: 'gauntlet_requests_total{server="gateway", code="429"}', values: 0+10x30}
      - {series: 'gauntlet_replicas{state="failing"}', values: 1+0x30}
      - {series: gauntlet_replica_restarts_total, values: 0+1x30}
      - {series: 'gauntlet_stage_attempts_total{stage="quantize", outcome="platform fault"}', values: 0+1x30}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 6}]
