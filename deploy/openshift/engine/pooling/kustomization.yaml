# An embedder or a reranker. The plugin takes its shape from variables, over the flags.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common]
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --runner=pooling}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SENDNN_INFERENCE_WARMUP_PROMPT_LENS, value: $(MAX_MODEL_LEN)}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SENDNN_INFERENCE_WARMUP_BATCH_SIZES, value: $(MAX_BATCH_SIZE)}
