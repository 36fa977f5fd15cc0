# docs/operations.md says what to do about each.
groups:
  - name: qmm
    rules:
      - alert: QmmDown
        expr: up{job="qmm"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
      - alert: QmmNotReady
        expr: qmm_ready == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is up but not ready"
      - alert: QmmServerErrors
        expr: |
          sum by (instance) (rate(qmm_requests_total{code=~"INTERNAL|UNKNOWN|DATA_LOSS|UNAVAILABLE"}[5m]))
            / sum by (instance) (rate(qmm_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of its calls"
      - alert: QmmShedding
        expr: |
          sum by (instance) (rate(qmm_shed_total[5m]))
            / sum by (instance) (rate(qmm_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} sheds over 1% of its calls"
      - alert: QmmDeadlinesMissed
        expr: |
          sum by (instance) (rate(qmm_requests_total{code="DEADLINE_EXCEEDED"}[5m]))
            / sum by (instance) (rate(qmm_requests_total[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} misses over 5% of its deadlines"
      - alert: QmmSlowQueue
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (
            rate(qmm_stage_duration_seconds_bucket{stage="queue"}[5m]))) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps calls queued for over 100 ms"
      - alert: QmmSaturated
        expr: rate(qmm_device_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps its device over 90% busy"
      - alert: QmmWeightsNearLimit
        expr: qmm_resident_bytes / ignoring (limit) qmm_limit_bytes{limit="resident"} > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has used over 90% of its room for weights"
