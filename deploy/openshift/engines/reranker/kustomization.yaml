apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -reranker
labels:
  - {pairs: {app.kubernetes.io/instance: reranker}, includeSelectors: true}
resources: [../../engine/pooling]
configMapGenerator:
  - {name: spyre-engine, envs: [shape.env]}
transformers: [../../engine/resources]
