# For `promtool test rules`. The release is demo in the namespace ml, with two ranks. A value lasts a minute.
rule_files: [rules.json]
tests:
  - name: a healthy job, beside another release that is not
    interval: 1m
    input_series:
      - {series: 'rankmesh_world_size{namespace="ml", pod="demo-rankmesh-0"}', values: 2x3 1x5 2x20}
      - {series: 'rankmesh_committed_step{namespace="ml", pod="demo-rankmesh-0"}', values: 0+10x30}
      - {series: 'rankmesh_checkpoint_age_seconds{namespace="ml", pod="demo-rankmesh-0"}', values: 30x30}
      # This rank resumed from a checkpoint, and writes none since it shares the folder.
      - {series: 'rankmesh_checkpoint_age_seconds{namespace="ml", pod="demo-rankmesh-1"}', values: 9000+60x30}
      - {series: 'rankmesh_checkpoint_failures_total{namespace="ml", pod="demo-rankmesh-0"}', values: 1x30}
      - {series: 'rankmesh_certificate_expiry_timestamp_seconds{namespace="ml", pod="demo-rankmesh-0", certificate="tls"}', values: 700000x30}
      - {series: 'rankmesh_oldest_call_seconds{namespace="ml", pod="demo-rankmesh-2-rankmesh-0"}', values: 900x30}
      - {series: 'rankmesh_oldest_call_seconds{namespace="other", pod="demo-rankmesh-0"}', values: 900x30}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a finished run
    interval: 1m
    input_series:
      - {series: 'rankmesh_finished{namespace="ml", pod="demo-rankmesh-0"}', values: 1x30}
      - {series: 'rankmesh_world_size{namespace="ml", pod="demo-rankmesh-0"}', values: 1x30}
      - {series: 'rankmesh_committed_step{namespace="ml", pod="demo-rankmesh-0"}', values: 500x30}
      - {series: 'rankmesh_checkpoint_age_seconds{namespace="ml", pod="demo-rankmesh-0"}', values: 9000+60x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: one rank stays late, and one is late for a minute
    interval: 1m
    input_series:
      - {series: 'rankmesh_lateness_ratio{namespace="ml", pod="demo-rankmesh-0"}', values: 0x8 1 1 0x20}
      - {series: 'rankmesh_lateness_ratio{namespace="ml", pod="demo-rankmesh-1"}', values: 0.3x30}
    alert_rule_test:
      - alertname: RankmeshSlowRank
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh, pod: demo-rankmesh-1}
            exp_annotations: {summary: The others wait for the rank demo-rankmesh-1 for 30% of the time.}

  - name: the writer of checkpoints has gone, and the other rank resumed long ago
    interval: 1m
    input_series:
      - {series: 'rankmesh_checkpoint_step{namespace="ml", pod="demo-rankmesh-0"}', values: 900x5 stale}
      - {series: 'rankmesh_checkpoint_age_seconds{namespace="ml", pod="demo-rankmesh-0"}', values: 30x5 stale}
      - {series: 'rankmesh_checkpoint_step{namespace="ml", pod="demo-rankmesh-1"}', values: 100x70}
      - {series: 'rankmesh_checkpoint_age_seconds{namespace="ml", pod="demo-rankmesh-1"}', values: 9000+60x70}
    alert_rule_test:
      - {alertname: RankmeshCheckpointOld, eval_time: 10m, exp_alerts: []}
      - alertname: RankmeshCheckpointOld
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh}
            exp_annotations: {summary: The newest checkpoint is 3h 40m 0s old.}

  - name: no pod runs
    interval: 1m
    alert_rule_test:
      - alertname: RankmeshRanksMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh}
            exp_annotations: {summary: The job has 0 of its 2 ranks.}

  - name: all is wrong, in a pod of a Job
    interval: 1m
    input_series:
      - {series: 'rankmesh_finished{namespace="ml", pod="demo-rankmesh-0-x7k2p"}', values: 0x30}
      - {series: 'rankmesh_world_size{namespace="ml", pod="demo-rankmesh-0-x7k2p"}', values: 1x30}
      - {series: 'rankmesh_committed_step{namespace="ml", pod="demo-rankmesh-0-x7k2p"}', values: 1999999 2000000x29}
      - {series: 'rankmesh_oldest_call_seconds{namespace="ml", pod="demo-rankmesh-0-x7k2p"}', values: 0+60x30}
      - {series: 'rankmesh_checkpoint_age_seconds{namespace="ml", pod="demo-rankmesh-0-x7k2p"}', values: 3000+60x30}
      - {series: 'rankmesh_checkpoint_failures_total{namespace="ml", pod="demo-rankmesh-0-x7k2p"}', values: 0x5 1x24}
      - {series: 'rankmesh_certificate_expiry_timestamp_seconds{namespace="ml", pod="demo-rankmesh-0-x7k2p", certificate="tls"}', values: 7920x30}
    alert_rule_test:
      - {alertname: RankmeshNoProgress, eval_time: 10m, exp_alerts: []}
      - alertname: RankmeshNoProgress
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, rankmesh_job: ml.demo-rankmesh}
            exp_annotations: {summary: "The job has stayed at step 2000000 for 600 s. `rankmesh status` says why."}
      - alertname: RankmeshCallStuck
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, rankmesh_job: ml.demo-rankmesh}
            exp_annotations: {summary: "A call has waited for 12m 0s. `rankmesh status` says for whom."}
      - alertname: RankmeshRanksMissing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh}
            exp_annotations: {summary: The job has 1 of its 2 ranks.}
      - alertname: RankmeshCheckpointOld
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh}
            exp_annotations: {summary: The newest checkpoint is 1h 2m 0s old.}
      - alertname: RankmeshCheckpointFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh, pod: demo-rankmesh-0-x7k2p}
            exp_annotations: {summary: The rank demo-rankmesh-0-x7k2p could not write a checkpoint. Its log says why.}
      - alertname: RankmeshCertificateExpiring
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rankmesh_job: ml.demo-rankmesh, certificate: tls}
            exp_annotations: {summary: The certificate tls has 2h 0m 0s left. After that no rank can join.}
