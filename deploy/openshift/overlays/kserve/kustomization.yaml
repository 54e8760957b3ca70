# In front of an InferenceService that exists already. Set `namespace` to the one that holds it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spyre-gateway
resources:
  - ../../base
  - predictor.yaml
configMapGenerator:
  - {name: spyre-engine-kserve, envs: [shape.env]}
patches:
  - path: gateway.yaml
replacements:
  - source: {kind: ConfigMap, name: spyre-engine-kserve, fieldPath: data.NAME}
    targets:
      - select: {kind: Service, name: spyre-engine-kserve}
        fieldPaths: ["spec.selector.[serving.kserve.io/inferenceservice]"]
      - select: {kind: NetworkPolicy, name: spyre-engine-kserve}
        fieldPaths: ["spec.podSelector.matchLabels.[serving.kserve.io/inferenceservice]"]
