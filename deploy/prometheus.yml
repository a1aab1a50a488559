# prometheus --config.file deploy/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: ltserve # /metrics needs no key. Under --ssl-certfile, add `scheme: https`
    static_configs:
      - targets: ["127.0.0.1:8000"]
