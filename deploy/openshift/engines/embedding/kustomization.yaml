apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -embedding
labels:
  - {pairs: {app.kubernetes.io/instance: embedding}, includeSelectors: true}
resources: [../../engine/pooling]
configMapGenerator:
  - {name: spyre-engine, envs: [shape.env]}
transformers: [../../engine/resources]
