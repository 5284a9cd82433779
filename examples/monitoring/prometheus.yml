# Scrapes a daemon that was started with --metrics 127.0.0.1:9420.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: pollux
    static_configs:
      - targets: ["127.0.0.1:9420"]
