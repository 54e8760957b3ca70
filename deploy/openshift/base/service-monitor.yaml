apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: spyre-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: spyre-gateway}
  endpoints:
    - {port: admin, path: /metrics, interval: 15s}
