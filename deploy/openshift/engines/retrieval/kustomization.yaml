apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -retrieval
labels:
  - {pairs: {app.kubernetes.io/instance: retrieval}, includeSelectors: true}
resources: [../../engine/generate]
configMapGenerator:
  - {name: spyre-engine, envs: [shape.env]}
transformers: [../../engine/resources]
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-auto-tool-choice}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tool-call-parser=granite}
