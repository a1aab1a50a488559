groups:
  - name: ltserve
    rules:
      - alert: LtserveDown
        expr: >-
          up{job="ltserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: LtserveOutOfMemory
        expr: >-
          increase(ltserve:out_of_memory_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ran out of memory; its log has the ledger"
      - alert: LtserveWorkersRestarting
        expr: >-
          increase(ltserve:worker_restarts_total[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing workers"
      - alert: LtserveMemoryOverCapacity
        expr: >-
          sum by (instance, device) (ltserve:memory_system_bytes)
          > on (instance, device) ltserve:memory_capacity_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds more than its limit. On several hosts, multiply the capacity by their number"
      - alert: LtserveMemoryUnaccounted
        expr: >-
          sum by (instance) (ltserve:memory_bytes{purpose="unaccounted"})
          / sum by (instance) (ltserve:memory_system_bytes) > 0.15
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds memory that its ledger cannot explain"
      - alert: LtservePreempting
        expr: >-
          rate(ltserve:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} recomputes requests for lack of KV; raise --memory or lower --max-num-seqs"
      - alert: LtserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (instance, le) (rate(ltserve:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 10 s to a first token"
      - alert: LtserveRequestsFailing
        expr: >-
          increase(ltserve:request_success_total{finished_reason="error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has failed requests that it had admitted"
      - alert: LtserveJobFailed
        expr: >-
          delta(ltserve:training_jobs{status="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has failed a fine-tuning job"
      - alert: LtserveJobStarved
        expr: >-
          rate(ltserve:training_steps_total[30m]) == 0
          and on (instance, model_name) ltserve:training_jobs{status="running"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a job that makes no progress"
      - alert: LtserveNameNotFollowed
        expr: >-
          ltserve:name_faults > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve what a name points to, and has kept an older version"
      - alert: LtserveVersionFailing
        expr: >-
          sum by (name, version) (rate(ltserve:version_requests_total{outcome=~"error|timeout"}[5m]))
          / sum by (name, version) (rate(ltserve:version_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.name }} fails over 5% of its requests"
      - alert: LtserveDiskFilling
        expr: >-
          ltserve:disk_usage_perc > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used over 90% of --max-disk"
