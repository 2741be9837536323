global:
  scrape_interval: 5s

scrape_configs:
  - job_name: telecine
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["telecine:9400"]
