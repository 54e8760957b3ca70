apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: spyre-engine-health
    files: [engine_health.py]
    options:
      disableNameSuffixHash: true  # a new version of the check must not reload a model
