global:
  scrape_interval: 5s

scrape_configs:
  - job_name: telecine
    static_configs:
      - targets: ["telecine:9400"]
