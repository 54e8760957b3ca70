# IBM's retrieval setup: Granite 8B on four cards, with an embedder and a reranker on one each.
# The gateway shares out the machine's cards. To choose them, list `launch.cards`.
state_dir: ../state

engines:
  - name: retrieval
    model: granite
    max_model_len: 32768
    max_batch_size: 32
    world_size: 4
    launch:
      model_path: /models/granite-3.3-8b-instruct
      args: [--enable-auto-tool-choice, --tool-call-parser, granite]
  - name: embedding
    model: granite-embedding
    task: embed
    max_model_len: 512
    max_batch_size: 4
    launch:
      model_path: /models/granite-embedding-125m-english
  - name: reranker
    model: bge-reranker
    task: rerank
    max_model_len: 512
    max_batch_size: 4
    launch:
      model_path: /models/bge-reranker-v2-m3

tenant_defaults:
  limits:
    # A chat without max_tokens reserves the whole context, and 15 of those fill this engine.
    interactive: {default_max_tokens: 2048}

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
  globex:
    keys:
