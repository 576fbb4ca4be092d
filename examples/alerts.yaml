# Prometheus alert rules for `everstep metrics --port`. Set the times to suit your steps and checkpoints.
groups:
  - name: everstep
    rules:
      - alert: EverstepJobFailed
        expr: everstep_failed == 1
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The job has failed or was killed. See `everstep status`."}
      - alert: EverstepNoProgress
        expr: >
          everstep_running == 1
          and time() - everstep_last_commit_timestamp_seconds > 900
          and time() - everstep_launch_timestamp_seconds > 1800
        labels: {severity: page}
        annotations: {summary: "No step has been committed for 15 minutes."}
      - alert: EverstepNoCheckpoint
        expr: >
          everstep_running == 1
          and time() - everstep_last_checkpoint_timestamp_seconds > 7200
          and time() - everstep_launch_timestamp_seconds > 7200
        labels: {severity: page}
        annotations: {summary: "No checkpoint has become durable for two hours."}
      - alert: EverstepReserveUsedUp
        expr: everstep_running == 1 and everstep_spares_ready == 0 and max_over_time(everstep_spares_ready[1d]) > 0
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "No spare is ready, so the next fault will slow every step."}
      - alert: EverstepManyEjections
        expr: increase(everstep_ejections_total[1h]) > 10
        labels: {severity: ticket}
        annotations: {summary: "Over ten replicas were ejected in an hour, as {{ $labels.cause }}."}
      - alert: EverstepLowGoodput
        expr: everstep_running == 1 and ignoring (class) delta(everstep_time_seconds{class="useful"}[6h]) < 0.85 * 6 * 3600
        for: 6h
        labels: {severity: ticket}
        annotations: {summary: "Goodput has stayed under 85%. See `everstep report`."}
