# Kubernetes fills in each variable from an engine's shape.env.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spyre-gateway
spec:
  template:
    spec:
      containers:
        - name: gateway
          envFrom:
            - {prefix: KSERVE_, configMapRef: {name: spyre-engine-kserve}}
          env:
            - name: GATEWAY_ENGINES
              value: |
                [{"name": "$(KSERVE_NAME)", "model": "$(KSERVE_MODEL)", "discover": true,
                  "chunk_tokens": $(KSERVE_CHUNK_TOKENS),
                  "url": "http://spyre-engine-kserve:8000",
                  "api_key": {"file": "/etc/spyre-keys/engine"},
                  "max_model_len": $(KSERVE_MAX_MODEL_LEN),
                  "max_batch_size": $(KSERVE_MAX_BATCH_SIZE)}]
