groups:
  - name: gemmserve
    rules:
      - alert: GemmserveAbsent
        expr: absent(up{job="gemmserve"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No server answers.

      - alert: GemmserveReplicaDown
        expr: up{job="gemmserve"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: GemmserveRestarting
        expr: changes(process_start_time_seconds{job="gemmserve"}[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check its log and its memory limit."

      - alert: GemmserveDeviceDown
        expr: gemmserve_device_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is down. GET /devices says why."

      - alert: GemmserveStoreDown
        expr: gemmserve_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use the store, and serves only what it has loaded."

      - alert: GemmserveInternalErrors
        # The second half sees a series' first errors, which increase() cannot.
        expr: >-
          increase(gemmserve_requests_total{code="500"}[5m]) > 0
          or (gemmserve_requests_total{code="500"} unless gemmserve_requests_total offset 5m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.operator }} failed on {{ $labels.instance }}. Its log says why."

      - alert: GemmserveStoreFull
        expr: >-
          increase(gemmserve_requests_total{code="507"}[5m]) > 0
          or (gemmserve_requests_total{code="507"} unless gemmserve_requests_total offset 5m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused an upload, since the store is full."

      - alert: GemmserveRefusing
        expr: >-
          sum(rate(gemmserve_requests_total{code=~"503|504"}[5m]))
          / sum(rate(gemmserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused or too late."

      - alert: GemmserveQueueing
        expr: >-
          histogram_quantile(0.99,
          sum by (le) (rate(gemmserve_request_seconds_bucket{stage="queue"}[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests wait {{ $value | humanizeDuration }} for a device. Add replicas."

      - alert: GemmservePoolThrashing
        expr: rate(gemmserve_pool_evictions_total[5m]) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps preparing weights again. Raise --memory-budget."
