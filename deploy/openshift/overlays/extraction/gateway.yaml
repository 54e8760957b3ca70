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
            - {prefix: EXTRACTION_, configMapRef: {name: spyre-engine-extraction}}
          env:
            - name: GATEWAY_ENGINES
              value: |
                [{"name": "$(EXTRACTION_NAME)", "model": "$(EXTRACTION_MODEL)", "task": "generate",
                  "chunk_tokens": $(EXTRACTION_CHUNK_TOKENS),
                  "url": "http://spyre-engine-extraction:8000",
                  "api_key": {"file": "/etc/spyre-keys/engine"},
                  "max_model_len": $(EXTRACTION_MAX_MODEL_LEN),
                  "max_batch_size": $(EXTRACTION_MAX_BATCH_SIZE)}]
