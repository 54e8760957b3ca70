# For clusters whose Spyre operator runs in `externalDeviceReservation` mode.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: spyre-engine-.*}
    patch: |
      - {op: add, path: /spec/template/spec/schedulerName, value: spyre-scheduler}
