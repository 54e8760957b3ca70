# IBM's entity extraction setup: Granite 8B on one card, for short prompts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spyre-gateway
resources:
  - ../../base
  - ../../../engine-health
  - ../../engines/extraction
patches:
  - path: gateway.yaml
