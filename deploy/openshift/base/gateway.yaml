apiVersion: apps/v1
kind: Deployment
metadata:
  name: spyre-gateway
spec:
  # Two gateways would each admit an engine's worth of work.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: spyre-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: spyre-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than `server.shutdown_timeout_s`, in which running answers finish.
      terminationGracePeriodSeconds: 315
      securityContext:  # restricted-v2 chooses the user and the volumes' group
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: spyre-gateway
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz. With no engine up, the gateway must still queue work, explain its
          # refusals, and tell the engines' probes which of them is hung.
          readinessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}  # queued bodies take up to `server.max_queued_mib`
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/spyre-gateway, readOnly: true}
            - {name: keys, mountPath: /etc/spyre-keys, readOnly: true}
            - {name: state, mountPath: /var/lib/spyre-gateway}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: spyre-gateway}}
        - {name: keys, secret: {secretName: spyre-keys}}
        - {name: state, persistentVolumeClaim: {claimName: spyre-gateway}}
        - {name: tmp, emptyDir: {}}
---
# The salt secret, the database and batch files. SQLite needs block storage, not NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: spyre-gateway
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
