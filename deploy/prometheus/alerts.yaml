# For a scrape job named stayline, which docs/guides/monitoring.md shows. It needs the read-only key that
# `stayline key` prints, and not the token.
groups:
  - name: stayline
    rules:
      - alert: StaylineLighthouseDown
        expr: up{job="stayline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The lighthouse is down. Jobs train on, but stall at their next failure.

      # Make the window longer than a step, or than the time between two syncs of DiLoCo.
      - alert: StaylineJobStalled
        expr: >-
          changes(stayline_job_step[10m]) == 0
          and stayline_job_step offset 10m
          and on (instance, training_job) stayline_job_state{state=~"training|waiting"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.training_job }} has committed no step for 10 minutes."

      - alert: StaylineJobAbandoned
        expr: stayline_job_state{state="idle"} == 1 and ignoring (state) stayline_job_step > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "All replicas of {{ $labels.training_job }} are gone, and it has not finished."

      - alert: StaylineOneReplicaLeft
        expr: >-
          stayline_job_replicas{state="training"} == 1
          and max_over_time(stayline_job_replicas{state="training"}[1h]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.training_job }} is one failure away from its last checkpoint."

      - alert: StaylineGoodputLow
        expr: >-
          rate(stayline_job_lost_seconds_total[15m])
          > rate(stayline_job_useful_seconds_total[15m]) / 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.training_job }} loses more than a fifth of its time."
