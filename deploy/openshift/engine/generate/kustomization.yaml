# An engine that writes text.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common]
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-num-batched-tokens=$(CHUNK_TOKENS)}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-prefix-caching}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-prompt-tokens-details}
