# These Prometheus rules expect a scrape job named ngramd.
groups:
  - name: ngramd
    rules:
      - alert: NgramdDown
        expr: up{job="ngramd"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "ngramd at {{ $labels.instance }} does not answer. Its engines serve without drafts."
          action: Start it, and read its log for why it ended. Engines attach again by themselves.
      - alert: NgramdNotScraped
        expr: absent(up{job="ngramd"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no ngramd, so no other alert of these can fire.
          action: Call the scrape job ngramd. In Kubernetes, look for the pods and their PodMonitor.
      - alert: NgramdGone
        expr: count by (instance) (count_over_time(up{job="ngramd"}[30m])) unless on (instance) up{job="ngramd"}
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "Service discovery no longer lists ngramd at {{ $labels.instance }}."
          action: Look for an evicted or unscheduled pod. If it was removed on purpose, this ends by itself.
      - alert: NgramdRestarted
        expr: changes(ngramd_start_time_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "ngramd at {{ $labels.instance }} has restarted."
          action: >-
            Its log gives the reason. If it gives none, the daemon was killed, and lost the responses
            since its last snapshot. Look for the OOM killer or a failed liveness probe.
      - alert: NgramdUnhealthy
        expr: ngramd_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "ngramd at {{ $labels.instance }} is stalled, is still starting, or cannot carry out a forget."
          action: >-
            `ngramd status` names which. Restart it only if its supervisor has stalled. If its disk
            is full, make room: a restart would lose what it has not saved.
      - alert: NgramdWorkersRestarting
        expr: sum without (worker) (increase(ngramd_worker_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.instance }} keep ending."
          action: >-
            Its log has each one's signal. Look for the kernel's OOM killer, and leave room for
            --memory-limit and --corpus-size together.
      - alert: NgramdSlowsEngine
        expr: >-
          ngramd_engine_speedup_ratio < 0.95
          and ignoring (mode) ngramd_engine_mode{mode="on"} == 1
          and rate(ngramd_engine_steps_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} is slower with ngramd: {{ $value | humanize }} times its speed without."
          action: >-
            Switch it with `ngramd engine set NAME --mode shadow`, which needs no restart. Then look
            at its wait in each step, and at the CPUs that the workers have.
      - alert: NgramdDraftsLate
        expr: rate(ngramd_engine_late_total[5m]) > 0.05 * rate(ngramd_engine_rows_total[5m])
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the drafts for {{ $labels.engine }} miss their deadline."
          action: The workers lack CPU time. Give them cores of their own with --cpus, or lift the CPU limit.
      - alert: NgramdOverloaded
        expr: rate(ngramd_engine_shed_total[5m]) > 0.05 * rate(ngramd_engine_rows_total[5m])
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests of {{ $labels.engine }} go without a draft, for lack of time."
          action: Raise --workers, each with a core, or deadline_ms. The engine's log says how many it wants.
      - alert: NgramdOutOfMemory
        expr: sum without (worker) (increase(ngramd_worker_memory_refusals_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "ngramd at {{ $labels.instance }} refuses histories or indexes."
          action: Raise --memory-limit. It takes up to 39 bytes for each token in flight.
      - alert: NgramdSavesFailing
        expr: increase(ngramd_save_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "ngramd at {{ $labels.instance }} cannot save. What it has forgotten may still be on its disk."
          action: Its log names the cause. Make room in the --state-dir, or fix its permissions. It tries again.
      - alert: NgramdFleetBehind
        expr: ngramd_fleet_lag_seconds > 5
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "ngramd at {{ $labels.instance }} is out of step with its fleet, and forgets do not reach it."
          action: >-
            `ngramd status` names the cause. Fix the server or the credentials. If it names none,
            the log carries too much: split the fleet.
      - alert: NgramdFleetFailing
        expr: avg_over_time(ngramd_fleet_problem[3m]) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ngramd at {{ $labels.instance }} cannot write or read its fleet's log, so its forgets stay on this host."
          action: >-
            `ngramd status` quotes the server's error. If the server is full, raise its maxmemory.
      - alert: NgramdUnused
        expr: ngramd_clients == 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "No engine is attached to ngramd at {{ $labels.instance }}."
          action: >-
            An engine's log says why: another name, user, NGRAMD_SHM_DIR or release. On a host with
            no engine, silence this.
