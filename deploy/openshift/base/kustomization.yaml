# The gateway. An overlay adds engines, and lists them in GATEWAY_ENGINES.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
  - network.yaml
  - service-monitor.yaml
  - prometheus-rule.yaml
configMapGenerator:
  - name: spyre-gateway
    files: [gateway.yaml=settings.yaml]
    options:
      disableNameSuffixHash: true  # the gateway reloads it without a restart
labels:
  - pairs: {app.kubernetes.io/name: spyre-gateway}
images:
  - name: spyre-gateway
    newName: image-registry.openshift-image-registry.svc:5000/spyre-gateway/spyre-gateway
    newTag: 0.1.0
