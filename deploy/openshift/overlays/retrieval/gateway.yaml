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
            - {prefix: RETRIEVAL_, configMapRef: {name: spyre-engine-retrieval}}
            - {prefix: EMBEDDING_, configMapRef: {name: spyre-engine-embedding}}
            - {prefix: RERANKER_, configMapRef: {name: spyre-engine-reranker}}
          env:
            - name: GATEWAY_ENGINES
              value: |
                [{"name": "$(RETRIEVAL_NAME)", "model": "$(RETRIEVAL_MODEL)", "task": "generate",
                  "chunk_tokens": $(RETRIEVAL_CHUNK_TOKENS),
                  "url": "http://spyre-engine-retrieval:8000",
                  "api_key": {"file": "/etc/spyre-keys/engine"},
                  "max_model_len": $(RETRIEVAL_MAX_MODEL_LEN),
                  "max_batch_size": $(RETRIEVAL_MAX_BATCH_SIZE)},
                 {"name": "$(EMBEDDING_NAME)", "model": "$(EMBEDDING_MODEL)", "task": "embed",
                  "url": "http://spyre-engine-embedding:8000",
                  "api_key": {"file": "/etc/spyre-keys/engine"},
                  "max_model_len": $(EMBEDDING_MAX_MODEL_LEN),
                  "max_batch_size": $(EMBEDDING_MAX_BATCH_SIZE)},
                 {"name": "$(RERANKER_NAME)", "model": "$(RERANKER_MODEL)", "task": "rerank",
                  "url": "http://spyre-engine-reranker:8000",
                  "api_key": {"file": "/etc/spyre-keys/engine"},
                  "max_model_len": $(RERANKER_MAX_MODEL_LEN),
                  "max_batch_size": $(RERANKER_MAX_BATCH_SIZE)}]
