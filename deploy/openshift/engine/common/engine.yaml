# Each folder of ../../engines adds a name, and the ConfigMap that these variables come from.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spyre-engine
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a new pod needs an old pod's cards
  selector:
    matchLabels: {app.kubernetes.io/name: spyre-engine}
  template:
    metadata:
      labels: {app.kubernetes.io/name: spyre-engine}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: registry.redhat.io/rhaii/vllm-spyre-rhel9:3.5.0
          args:
            - --model=$(MODEL_PATH)
            - --served-model-name=$(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --max-model-len=$(MAX_MODEL_LEN)
            - --max-num-seqs=$(MAX_BATCH_SIZE)
            - --tensor-parallel-size=$(AIU_WORLD_SIZE)
            - --disable-uvicorn-access-log
          envFrom:
            - configMapRef: {name: spyre-engine}
          env:
            - name: ENGINE_VERDICT_URL
              value: http://spyre-gateway:9090/engines/$(NAME)/healthz
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: spyre-keys, key: engine}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
            - {name: VLLM_HOST_IP, value: 127.0.0.1}
            - {name: GLOO_SOCKET_IFNAME, value: lo}
            - {name: MASTER_ADDR, value: 127.0.0.1}
            - {name: MASTER_PORT, value: "12355"}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: HF_HOME, value: /tmp/hf_home}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # 30 minutes, to compile for the cards
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          # Two minutes of failures, so that neither a busy engine nor an old verdict reloads a
          # model. There is no readiness probe, as the gateway judges that for itself.
          livenessProbe:
            exec:
              command: [python3, /health/engine_health.py]
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          resources:  # all set from the shape, by ../resources
            requests: {cpu: "0"}
            limits: {memory: "0", ibm.com/spyre_pf: "0"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: health, mountPath: /health, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: spyre-models, readOnly: true}}
        - {name: health, configMap: {name: spyre-engine-health}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: spyre-engine
spec:
  selector: {app.kubernetes.io/name: spyre-engine}
  ports:
    - {name: http, port: 8000, targetPort: http}
