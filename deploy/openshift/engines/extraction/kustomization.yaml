apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -extraction
labels:
  - {pairs: {app.kubernetes.io/instance: extraction}, includeSelectors: true}
resources: [../../engine/generate]
configMapGenerator:
  - {name: spyre-engine, envs: [shape.env]}
transformers: [../../engine/resources]
