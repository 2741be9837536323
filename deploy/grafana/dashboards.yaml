apiVersion: 1
providers:
  - name: telecine
    type: file
    options:
      path: /etc/grafana/dashboards
