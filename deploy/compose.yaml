# Ports are published on loopback only: there is no TLS here, and the dashboards have no login.
name: telecine

services:
  telecine:
    build:
      context: ..
      dockerfile: Dockerfile.cuda
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolVLM2-256M-Video-Instruct}
      - --listen=0.0.0.0:50051
      - --metrics=0.0.0.0:9400
      - --token-file=/run/secrets/token
    secrets: [token]
    init: true
    restart: on-failure
    shm_size: 2gb
    stop_grace_period: 30s
    ports:
      - 127.0.0.1:50051:50051
    volumes:
      - cache:/home/telecine/.cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu, compute, utility, video]

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [token]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/telecine.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/telecine.yaml:ro
      - ./grafana/telecine.json:/etc/grafana/dashboards/telecine.json:ro

secrets:
  token:
    environment: TELECINE_TOKEN

volumes:
  cache:
  prometheus:
