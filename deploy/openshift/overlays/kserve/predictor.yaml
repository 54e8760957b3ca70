# KServe's own Service may balance between pods, and the gateway keeps a ledger for each pod.
apiVersion: v1
kind: Service
metadata:
  name: spyre-engine-kserve
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    serving.kserve.io/inferenceservice: set-from-shape
    component: predictor
  ports:
    - {name: http, port: 8000}
---
# This cuts off every client that still calls the InferenceService directly.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spyre-engine-kserve
spec:
  podSelector:
    matchLabels:
      serving.kserve.io/inferenceservice: set-from-shape
      component: predictor
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: spyre-gateway}
