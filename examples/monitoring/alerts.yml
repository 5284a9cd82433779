# Alert rules for Pollux. The first expects the scrape job to be named "pollux".
groups:
  - name: pollux
    rules:
      - alert: PolluxDown
        expr: up{job="pollux"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pollux on {{ $labels.instance }} does not answer."

      - alert: PolluxReactorStuck
        expr: pollux_reactor_pass_seconds > 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Core {{ $labels.core }} on {{ $labels.instance }} serves no I/O."
          description: "Look for another process on that CPU with rpc.py doctor."

      - alert: PolluxCoreSaturated
        expr: rate(pollux_reactor_busy_seconds_total[5m]) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Core {{ $labels.core }} on {{ $labels.instance }} has no time to spare."
          description: "Give the daemon more cores with -m."

      - alert: PolluxDiskErrors
        expr: increase(pollux_bdev_errors_total{status=~"failed|nvme_error|no_space"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "I/O to {{ $labels.bdev }} on {{ $labels.instance }} fails: {{ $labels.status }}."

      - alert: PolluxDiskStalled
        expr: >
          pollux_bdev_in_flight > 0
          unless sum without (op) (increase(pollux_bdev_requests_total[1m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.bdev }} on {{ $labels.instance }} has I/O and completes none."

      - alert: PolluxDiskSlow
        expr: >
          histogram_quantile(0.99, sum without (op) (
            rate(pollux_bdev_latency_seconds_bucket{op=~"read|write"}[5m]))) > 0.1
          unless rate(pollux_bdev_qos_delayed_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1% of the I/O to {{ $labels.bdev }} on {{ $labels.instance }} takes over 100 ms."
          description: "No rate limit is the cause. rpc.py slow shows the requests."

      - alert: PolluxShortOfBuffers
        expr: rate(pollux_buffer_wait_seconds_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests queue for buffers on core {{ $labels.core }} of {{ $labels.instance }}."
          description: "Find a slow disk or host with rpc.py slow, or raise iobuf_set_options."

      - alert: PolluxPathDown
        expr: >
          max without (state) (
            pollux_path_state{state!~"optimized|non_optimized|inaccessible|disabled"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The path to {{ $labels.bdev }} through {{ $labels.traddr }} is down."

      - alert: PolluxNoPath
        expr: max by (job, instance, bdev) (pollux_path_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.bdev }} on {{ $labels.instance }} has no usable path."

      - alert: PolluxShortOfDescriptors
        expr: pollux_open_files / pollux_open_files_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pollux on {{ $labels.instance }} will soon be unable to accept a host."
          description: "Raise LimitNOFILE."
