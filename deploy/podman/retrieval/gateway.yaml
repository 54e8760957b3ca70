# IBM's retrieval setup, on six cards. Edits take effect without a restart.
server:
  # Inside the container. The unit's PublishPort lines decide who can reach them.
  host: 0.0.0.0
  admin_host: 0.0.0.0
  admin_keys: [{file: /run/secrets/spyre-admin-key}]

engines:
  - name: retrieval
    model: granite
    url: http://spyre-engine-retrieval:8000
    api_key: {file: /run/secrets/spyre-engine-key}
    max_batch_size: 32
  - name: embedding
    model: granite-embedding
    task: embed
    url: http://spyre-engine-embedding:8000
    api_key: {file: /run/secrets/spyre-engine-key}
    max_batch_size: 4
  - name: reranker
    model: bge-reranker
    task: rerank
    url: http://spyre-engine-reranker:8000
    api_key: {file: /run/secrets/spyre-engine-key}
    max_batch_size: 4

tenant_defaults:
  limits:
    # A chat without max_tokens reserves the whole context, and 15 of those fill this engine.
    interactive: {default_max_tokens: 2048}

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
