# After an edit, run deploy/monitoring/generate.py to renew OpenShift's copy.
groups:
  - name: spyre-gateway
    rules:
      - alert: SpyreSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model, le) (
            rate(gateway_time_to_first_token_seconds_bucket{lane="interactive"}[10m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: People wait over 10 s for the first token from {{ $labels.model }}.
          runbook_url: docs/runbook.md#slow-first-token

      # A refused request has no first token, so the rule above cannot see it.
      - alert: SpyreRequestsRefused
        expr: |
          sum by (model) (rate(gateway_requests_total{
            lane="interactive", outcome=~"queue_full|queue_timeout|no_engine"}[10m]))
          / sum by (model) (rate(gateway_requests_total{lane="interactive"}[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of interactive requests to {{ $labels.model }} find no room.
          runbook_url: docs/runbook.md#requests-refused

      # A long queue that moves is a night's normal work.
      - alert: SpyreBackgroundStarved
        expr: |
          max by (model) (gateway_oldest_queued_seconds{lane="background"}) > 900
          unless sum by (model) (
            rate(gateway_requests_total{lane="background", outcome="completed"}[15m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Background work for {{ $labels.model }} is waiting and none has finished in 15 minutes.
          runbook_url: docs/runbook.md#background-work-starved

      # Yields are left out: they are how the gateway makes room for people.
      - alert: SpyreFrequentPreemption
        expr: |
          sum by (model) (rate(gateway_preemptions_total{kind!="yield"}[10m]))
          / sum by (model) (rate(gateway_request_preemptions_count[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The engines of {{ $labels.model }} pause or preempt more than once in ten requests.
          runbook_url: docs/runbook.md#frequent-preemption

      - alert: SpyreEngineDown
        expr: gateway_engine_up == 0 unless gateway_engine_isolated == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The engine {{ $labels.engine }} has taken no requests for 5 minutes.
          runbook_url: docs/runbook.md#engine-down

      # With `discover`, a name that never resolves leaves no engine to be down.
      - alert: SpyreNoEngines
        expr: up{job="spyre-gateway"} == 1 unless on (job, instance) gateway_engine_up
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The gateway has found no engine.
          runbook_url: docs/runbook.md#engine-down

      # A restart soon clears the gauge, so the alert looks back.
      - alert: SpyreEngineLeaking
        expr: max_over_time(gateway_engine_leaking[15m]) == 1
        labels: {severity: warning}
        annotations:
          summary: The engine {{ $labels.engine }} has lost KV blocks, and only a restart frees them.
          runbook_url: docs/runbook.md#engine-leaking

      - alert: SpyreIsolationFailed
        expr: min_over_time(gateway_engine_isolated[2m]) == 0
        labels: {severity: critical}
        annotations:
          summary: The engine {{ $labels.engine }} failed the isolation test, and serves nobody.
          runbook_url: docs/runbook.md#isolation-failed

      - alert: SpyreGatewayDown
        expr: absent(up{job="spyre-gateway"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot reach the gateway.
          runbook_url: docs/runbook.md#gateway-down
