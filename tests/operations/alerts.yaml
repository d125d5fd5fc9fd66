# For promtool. Each job but "fine" has one thing wrong with it.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="stayline"}', values: 1x20 0x20}
      - {series: 'stayline_job_step{training_job="fine"}', values: 0+5x40}
      - {series: 'stayline_job_state{training_job="fine",state="training"}', values: 1x40}
      - {series: 'stayline_job_state{training_job="fine",state="idle"}', values: 0x40}
      - {series: 'stayline_job_replicas{training_job="fine",state="training"}', values: 1x40}
      - {series: 'stayline_job_lost_seconds_total{training_job="fine"}', values: 0+5x40}
      - {series: 'stayline_job_useful_seconds_total{training_job="fine"}', values: 0+55x40}
      - {series: 'stayline_job_step{training_job="stalled"}', values: 7x40}
      - {series: 'stayline_job_state{training_job="stalled",state="waiting"}', values: 1x40}
      - {series: 'stayline_job_step{training_job="gone"}', values: 7x40}
      - {series: 'stayline_job_state{training_job="gone",state="idle"}', values: 1x40}
      - {series: 'stayline_job_replicas{training_job="alone",state="training"}', values: 3x9 1x30}
      - {series: 'stayline_job_lost_seconds_total{training_job="slow"}', values: 0+20x40}
      - {series: 'stayline_job_useful_seconds_total{training_job="slow"}', values: 0+40x40}
    promql_expr_test:
      - expr: count by (alertname, training_job) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="StaylineLighthouseDown"}', value: 1}
          - {labels: '{alertname="StaylineJobStalled",training_job="stalled"}', value: 1}
          - {labels: '{alertname="StaylineJobAbandoned",training_job="gone"}', value: 1}
          - {labels: '{alertname="StaylineOneReplicaLeft",training_job="alone"}', value: 1}
          - {labels: '{alertname="StaylineGoodputLow",training_job="slow"}', value: 1}
