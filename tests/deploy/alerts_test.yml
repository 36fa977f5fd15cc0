# For `promtool test rules`: every alert fires for a replica in trouble, and none for a healthy one.
rule_files:
  - ../../deploy/prometheus/alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="qmm",instance="bad"}'
        values: 0+0x30
      - series: 'up{job="qmm",instance="good"}'
        values: 1+0x30
      - series: 'qmm_ready{instance="bad"}'
        values: 0+0x30
      - series: 'qmm_ready{instance="good"}'
        values: 1+0x30
      - series: 'qmm_requests_total{code="OK",instance="bad"}'
        values: 0+900x30
      - series: 'qmm_requests_total{code="OK",instance="good"}'
        values: 0+960x30
      - series: 'qmm_requests_total{code="INTERNAL",instance="bad"}'
        values: 0+20x30
      - series: 'qmm_requests_total{code="INTERNAL",instance="good"}'
        values: 0+5x30
      - series: 'qmm_requests_total{code="DEADLINE_EXCEEDED",instance="bad"}'
        values: 0+80x30
      - series: 'qmm_requests_total{code="DEADLINE_EXCEEDED",instance="good"}'
        values: 0+35x30
      - series: 'qmm_shed_total{reason="delay",instance="bad"}'
        values: 0+20x30
      - series: 'qmm_shed_total{reason="delay",instance="good"}'
        values: 0+5x30
      - series: 'qmm_stage_duration_seconds_bucket{stage="queue",le="0.1",instance="bad"}'
        values: 0+950x30
      - series: 'qmm_stage_duration_seconds_bucket{stage="queue",le="0.1",instance="good"}'
        values: 0+995x30
      - series: 'qmm_stage_duration_seconds_bucket{stage="queue",le="1",instance="bad"}'
        values: 0+1000x30
      - series: 'qmm_stage_duration_seconds_bucket{stage="queue",le="1",instance="good"}'
        values: 0+1000x30
      - series: 'qmm_stage_duration_seconds_bucket{stage="queue",le="+Inf",instance="bad"}'
        values: 0+1000x30
      - series: 'qmm_stage_duration_seconds_bucket{stage="queue",le="+Inf",instance="good"}'
        values: 0+1000x30
      - series: 'qmm_device_busy_seconds_total{instance="bad"}'
        values: 0+57x30
      - series: 'qmm_device_busy_seconds_total{instance="good"}'
        values: 0+50x30
      - series: 'qmm_resident_bytes{instance="bad"}'
        values: 95+0x30
      - series: 'qmm_resident_bytes{instance="good"}'
        values: 85+0x30
      - series: 'qmm_limit_bytes{limit="resident",instance="bad"}'
        values: 100+0x30
      - series: 'qmm_limit_bytes{limit="resident",instance="good"}'
        values: 100+0x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - labels: '{instance="bad"}'
            value: 8
