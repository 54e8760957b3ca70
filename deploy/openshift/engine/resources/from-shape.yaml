# Kubernetes expands no variables in `resources`, so they are copied from the shape here.
apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: resources-from-shape
replacements:
  - source: {kind: ConfigMap, fieldPath: data.AIU_WORLD_SIZE}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.resources.limits.[ibm.com/spyre_pf]"]
  - source: {kind: ConfigMap, fieldPath: data.MEMORY}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.resources.limits.memory"]
  - source: {kind: ConfigMap, fieldPath: data.CPU}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.resources.requests.cpu"]
