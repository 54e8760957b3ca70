apiVersion: 1
providers:
  - name: spyre-gateway
    folder: Spyre gateway
    type: file
    options:
      path: /etc/spyre-grafana/dashboards
