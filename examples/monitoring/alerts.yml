# Prometheus alert rules for queuepace. Scrape it as the job `queuepace`.
# queuepace_alert has waited for `alerts.after` already, so those rules need no `for`.
groups:
  - name: queuepace
    rules:
      - alert: QueuepaceDown
        expr: up{job="queuepace"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: queuepace does not answer. Its workers run on, but their count is not adjusted.
      - alert: QueuepaceSlaMissed
        expr: queuepace_alert{alert="sla_missed"} == 1
        labels: { severity: critical }
        annotations:
          summary: Pool {{ $labels.pool }} misses its SLA.
      - alert: QueuepaceWorkersFailing
        expr: queuepace_alert{alert="workers_failing"} == 1
        labels: { severity: critical }
        annotations:
          summary: The workers of pool {{ $labels.pool }} do not get to work.
      - alert: QueuepaceMetricsLost
        expr: queuepace_alert{alert="metrics_lost"} == 1
        labels: { severity: warning }
        annotations:
          summary: Pool {{ $labels.pool }} cannot be measured, so it does not scale in.
      - alert: QueuepaceAtMaximum
        expr: queuepace_alert{alert="at_max"} == 1
        labels: { severity: warning }
        annotations:
          summary: Pool {{ $labels.pool }} wants more workers than it may have.
      - alert: QueuepacePauseForgotten
        expr: queuepace_paused == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: Pool {{ $labels.pool }} has been paused for four hours.
