# Several copies of one engine. The gateway follows the headless Service as they come and go.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spyre-gateway
resources:
  - ../../base
  - ../../../engine-health
  - ../../engines/extraction
patches:
  - path: gateway.yaml
  - target: {kind: Service, name: spyre-engine-extraction}
    patch: |
      - {op: add, path: /spec/clusterIP, value: None}
      # So that a pod which is starting, or failing, shows on the status page and in alerts.
      - {op: add, path: /spec/publishNotReadyAddresses, value: true}
  # The gateway names each of these engines by its address.
  - target: {kind: Deployment, name: spyre-engine-extraction}
    patch: |
      - op: test
        path: /spec/template/spec/containers/0/env/0/name
        value: ENGINE_VERDICT_URL
      - op: replace
        path: /spec/template/spec/containers/0/env/0/value
        value: http://spyre-gateway:9090/engines/$(NAME)-$(POD_IP)/healthz
      - op: add
        path: /spec/template/spec/containers/0/env/0
        value: {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
replicas:
  - {name: spyre-engine-extraction, count: 3}
