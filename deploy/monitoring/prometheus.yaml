global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# The gateway relays the engines' figures, so Prometheus needs no way to reach them.
scrape_configs:
  - job_name: spyre-gateway
    static_configs:
      - targets: ["spyre-gateway:9090"]
