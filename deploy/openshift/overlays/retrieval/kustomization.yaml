# IBM's retrieval setup: Granite 8B on four cards, an embedder and a reranker on one each.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spyre-gateway
resources:
  - ../../base
  - ../../../engine-health
  - ../../engines/retrieval
  - ../../engines/embedding
  - ../../engines/reranker
patches:
  - path: gateway.yaml
