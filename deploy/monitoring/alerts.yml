# docs/guides/operating.md says what to do about each.
groups:
  - name: paradraft-availability
    rules:
      - alert: ParadraftGatewayDown
        expr: up{job="paradraft"} == 0 or absent(up{job="paradraft"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the gateway.

      - alert: ParadraftNoReplicaReady
        expr: paradraft:replicas_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica can take requests.

      - alert: ParadraftReplicaDown
        expr: paradraft:replica_ready == 0 and on (job, instance) paradraft:replicas_ready > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.engine }} takes no requests.

      - alert: ParadraftWorkerRestarted
        expr: increase(paradraft:worker_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} was restarted.

      - alert: ParadraftRequestsFailing
        expr: |
          sum without (reason) (rate(paradraft:failed_requests_total{reason!="draining"}[5m]))
          > 0.01 * (
            sum without (finished_reason) (rate(vllm:request_success_total[5m]))
            or 0 * paradraft:replicas_ready
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than one request fails for every hundred that finish.

      - alert: ParadraftRequestKillsVerifiers
        expr: increase(paradraft:failed_requests_total{reason="kills_verifiers"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A request was given up because its verifiers kept dying.

  - name: paradraft-load
    rules:
      - alert: ParadraftSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.

      - alert: ParadraftQueueNotClearing
        expr: vllm:num_requests_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue of replica {{ $labels.engine }} does not empty.

      - alert: ParadraftCacheTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.engine }} keeps evicting running requests.

  - name: paradraft-speculation
    rules:
      - alert: ParadraftDrafterUnavailable
        expr: paradraft:speculation_off{reason="drafter_unavailable"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.engine }} decodes without its drafter.

      - alert: ParadraftDrafterOftenLate
        expr: increase(paradraft:drafter_misses_total[10m]) > 20
        labels: {severity: warning}
        annotations:
          summary: The drafter of replica {{ $labels.engine }} keeps missing rounds.

      # An idle verifier keeps its last verdict, so these two ask for traffic as well.
      - alert: ParadraftDrafterNotPaying
        expr: |
          avg_over_time(paradraft:speculation_off{reason=~"low_acceptance|slow_drafter"}[10m]) > 0.8
          and ignoring (reason) rate(vllm:generation_tokens_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Replica {{ $labels.engine }} has paused its drafter for {{ $labels.reason }}.

      - alert: ParadraftSlowerThanPlain
        expr: |
          avg_over_time(paradraft:speculation_speedup[10m]) < 0.9
          and rate(vllm:generation_tokens_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Speculation slows replica {{ $labels.engine }} down.
