# For `promtool test rules`. Each check lists every alert that fires, so a false one fails it.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: The gateway is down, and later its target is gone
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1 0 1 0 0 1 stale}
    promql_expr_test:
      - expr: &firing count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 1m
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="ParadraftGatewayDown"}', value: 1}
      - {expr: *firing, eval_time: 5m}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="ParadraftGatewayDown"}', value: 1}

  - name: One replica restarts, then stays down, then the other goes too
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:replica_ready{engine="0"}', values: 1x14 0x9}
      - {series: 'paradraft:replica_ready{engine="1"}', values: 1 0 1 0x21}
      - {series: 'paradraft:replicas_ready{engine="0"}', values: 2 1 2 1x11 0x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m}
      - {expr: *firing, eval_time: 7m}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="ParadraftReplicaDown", engine="1"}', value: 1}
      - {expr: *firing, eval_time: 15m}
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="ParadraftNoReplicaReady", engine="0"}', value: 1}

  - name: A worker is restarted once
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:worker_restarts_total{role="drafter"}', values: 0x4 1x20}
      - {series: 'paradraft:worker_restarts_total{role="verifier"}', values: 3x9 0x14}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ParadraftWorkerRestarted"}', value: 1}
      - {expr: *firing, eval_time: 16m}

  - name: Few requests fail, and then many. A drain does not count
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'vllm:request_success_total{finished_reason="stop"}', values: 0+1000x40}
      - {series: 'paradraft:failed_requests_total{reason="draining"}', values: 0+500x40}
      - {series: 'paradraft:failed_requests_total{reason="overloaded"}', values: 0+5x19 100+20x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ParadraftRequestsFailing"}', value: 1}

  - name: Requests fail before any has finished
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:replicas_ready', values: 1x20}
      - {series: 'paradraft:failed_requests_total{reason="unavailable"}', values: 0+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ParadraftRequestsFailing"}', value: 1}

  - name: One request kills its verifiers
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'vllm:request_success_total{finished_reason="stop"}', values: 0+1000x30}
      - {series: 'paradraft:failed_requests_total{reason="kills_verifiers"}', values: 0x4 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ParadraftRequestKillsVerifiers"}', value: 1}
      - {expr: *firing, eval_time: 16m}

  - name: 2% of first tokens are slow, and later 20%
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{le="5"}', values: 0+98x19 1960+80x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{le="10"}', values: 0+100x40}
      - {series: 'vllm:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 25m}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="ParadraftSlowFirstToken"}', value: 1}

  - name: One queue empties now and then, and the other never
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'vllm:num_requests_waiting{engine="0"}', values: 9x5 0 9x5}
      - {series: 'vllm:num_requests_waiting{engine="1"}', values: 2x12}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ParadraftQueueNotClearing", engine="1"}', value: 1}

  - name: One replica preempts once, and the other all the time
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'vllm:num_preemptions_total{engine="0"}', values: 0x4 30x15}
      - {series: 'vllm:num_preemptions_total{engine="1"}', values: 0+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="ParadraftCacheTooSmall", engine="1"}', value: 1}

  - name: One drafter comes back, one does not, and one replica has none
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:speculation_off{engine="0", reason="drafter_unavailable"}', values: 0 1 1 0 0}
      - {series: 'paradraft:speculation_off{engine="1", reason="drafter_unavailable"}', values: 0 1 1 1 1}
      - {series: 'paradraft:speculation_off{engine="2", reason="no_drafter"}', values: 1x4}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m}
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="ParadraftDrafterUnavailable", engine="1"}', value: 1}

  - name: One drafter is late now and then, and the other often
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:drafter_misses_total{engine="0"}', values: 0+1x20}
      - {series: 'paradraft:drafter_misses_total{engine="1"}', values: 0+5x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ParadraftDrafterOftenLate", engine="1"}', value: 1}

  - name: Drafters are paused for the load, for their drafts, and on an idle replica
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:speculation_off{engine="0", reason="load"}', values: 1x40}
      - {series: 'paradraft:speculation_off{engine="1", reason="low_acceptance"}', values: 1x40}
      - {series: 'paradraft:speculation_off{engine="2", reason="low_acceptance"}', values: 1x40}
      - {series: 'vllm:generation_tokens_total{engine="0"}', values: 0+100x40}
      - {series: 'vllm:generation_tokens_total{engine="1"}', values: 0+100x40}
      - {series: 'vllm:generation_tokens_total{engine="2"}', values: 100x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 25m}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ParadraftDrafterNotPaying", engine="1"}', value: 1}

  - name: Speculation breaks even, loses, and has lost on an idle replica
    interval: 1m
    input_series:
      - {series: 'up{job="paradraft"}', values: 1x60}
      - {series: 'paradraft:speculation_speedup{engine="0"}', values: 0.95x20}
      - {series: 'paradraft:speculation_speedup{engine="1"}', values: 0.8x20}
      - {series: 'paradraft:speculation_speedup{engine="2"}', values: 0.8x20}
      - {series: 'vllm:generation_tokens_total{engine="0"}', values: 0+100x20}
      - {series: 'vllm:generation_tokens_total{engine="1"}', values: 0+100x20}
      - {series: 'vllm:generation_tokens_total{engine="2"}', values: 100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ParadraftSlowerThanPlain", engine="1"}', value: 1}
