# Each service is expected in a scrape job whose name begins with "gauntlet".
groups:
  - name: gauntlet
    rules:
      - alert: GauntletServiceDown
        expr: up{job=~"gauntlet.*"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: GauntletRequestsFailing
        expr: |
          sum by (server) (rate(gauntlet_requests_total{code=~"Unknown|Internal|Unavailable|DataLoss|DeadlineExceeded|5.."}[5m]))
            / sum by (server) (rate(gauntlet_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.server }} fails over 5% of its requests"

      - alert: GauntletRequestsRefused
        expr: |
          sum(rate(gauntlet_requests_total{server="gateway", code=~"ResourceExhausted|429"}[5m]))
            / sum(rate(gauntlet_requests_total{server="gateway"}[5m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 5% of requests meet a full queue or quota

      - alert: GauntletReplicaCannotStart
        expr: sum(gauntlet_replicas{state="failing"}) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A replica keeps failing to start. ListDeployments has its last_error

      - alert: GauntletReplicasRestarting
        expr: sum(increase(gauntlet_replica_restarts_total[30m])) > 5
        labels: {severity: ticket}
        annotations:
          summary: Replicas keep being replaced. The deployer's log has the causes

      - alert: GauntletStageFaults
        expr: sum by (stage) (increase(gauntlet_stage_attempts_total{outcome="platform fault"}[15m])) > 5
        labels: {severity: ticket}
        annotations:
          summary: "The platform keeps failing the {{ $labels.stage }} stage"
