apiVersion: v1
kind: Service
metadata:
  name: spyre-gateway
spec:
  selector: {app.kubernetes.io/name: spyre-gateway}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: admin, port: 9090, targetPort: admin}
---
apiVersion: route.openshift.io/v1
kind: Route
metadata:
  name: spyre-gateway
  annotations:
    # The router's 30 s limit on silence would end any long reply that is not streamed. This
    # covers the background lane's 30 minutes in the queue, then 32,768 tokens at 4 a second.
    haproxy.router.openshift.io/timeout: 3h
    haproxy.router.openshift.io/disable_cookies: "true"
spec:
  to: {kind: Service, name: spyre-gateway}
  port: {targetPort: http}
  tls:
    termination: edge
    insecureEdgeTerminationPolicy: None  # a redirect would hide that a key was sent in the clear
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spyre-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: spyre-gateway}
  policyTypes: [Ingress]
  ingress:
    # The router and any application in the cluster. Each request needs a key.
    - ports: [{port: 8080}]
    - ports: [{port: 9090}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: openshift-user-workload-monitoring}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: spyre-engine}
---
# An engine's own key is not enough, since vLLM leaves /tokenize and /metrics open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spyre-engines
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: spyre-engine}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: spyre-gateway}
