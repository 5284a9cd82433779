# For promtool test rules: one daemon that is ill in every way, beside one that is well.
rule_files: [../../examples/monitoring/alerts.yml]
tests:
  - interval: 30s
    input_series:
      - {series: 'up{job="pollux",instance="ill"}', values: 0x50}
      - {series: 'up{job="pollux",instance="well"}', values: 1x50}
      - {series: 'pollux_reactor_pass_seconds{instance="ill"}', values: 0+30x50}
      - {series: 'pollux_reactor_pass_seconds{instance="well"}', values: 0.00001x50}
      - {series: 'pollux_reactor_busy_seconds_total{instance="ill"}', values: 0+30x50}
      - {series: 'pollux_reactor_busy_seconds_total{instance="well"}', values: 0+20x50}
      - {series: 'pollux_bdev_errors_total{instance="ill",status="failed"}', values: 0+1x50}
      - {series: 'pollux_bdev_errors_total{instance="well",status="miscompare"}', values: 0+1x50}
      - {series: 'pollux_bdev_in_flight{instance="ill"}', values: 3x50}
      - {series: 'pollux_bdev_in_flight{instance="well"}', values: 3x50}
      - {series: 'pollux_bdev_requests_total{instance="ill",op="read"}', values: 7x50}
      - {series: 'pollux_bdev_requests_total{instance="well",op="read"}', values: 0+9x50}
      - {series: 'pollux_bdev_requests_total{instance="well",op="write"}', values: 0x50}
      - {series: 'pollux_bdev_latency_seconds_bucket{instance="ill",op="read",le="0.25"}', values: 0+9x50}
      - {series: 'pollux_bdev_latency_seconds_bucket{instance="ill",op="read",le="+Inf"}', values: 0+9x50}
      - {series: 'pollux_bdev_latency_seconds_bucket{instance="well",op="read",le="0.25"}', values: 0+9x50}
      - {series: 'pollux_bdev_latency_seconds_bucket{instance="well",op="read",le="+Inf"}', values: 0+9x50}
      - {series: 'pollux_bdev_qos_delayed_total{instance="well"}', values: 0+9x50}
      - {series: 'pollux_buffer_wait_seconds_total{instance="ill"}', values: 0+90x50}
      - {series: 'pollux_buffer_wait_seconds_total{instance="well"}', values: 0+1x50}
      - {series: 'pollux_path_state{instance="ill",state="reconnect_is_delayed"}', values: 1x50}
      - {series: 'pollux_path_state{instance="well",state="inaccessible"}', values: 1x50}
      - {series: 'pollux_path_up{instance="ill",traddr="a"}', values: 0x50}
      - {series: 'pollux_path_up{instance="well",traddr="a"}', values: 0x50}
      - {series: 'pollux_path_up{instance="well",traddr="b"}', values: 1x50}
      - {series: 'pollux_open_files{instance="ill"}', values: 900x50}
      - {series: 'pollux_open_files{instance="well"}', values: 90x50}
      - {series: 'pollux_open_files_limit{instance="ill"}', values: 1024x50}
      - {series: 'pollux_open_files_limit{instance="well"}', values: 1024x50}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{instance="ill"}', value: 10}
