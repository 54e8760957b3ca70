# Engines that somebody else runs: a Spyre pool of two, and a GPU.
state_dir: ../state

engines:
  - {name: short, model: granite, url: "http://127.0.0.1:8001", max_batch_size: 16}
  - {name: long, model: granite, url: "http://127.0.0.1:8002", max_batch_size: 32}
  - name: gpu
    model: llama
    aliases: [gpt-4o-mini]  # for clients whose model name cannot be changed
    platform: stock
    url: http://127.0.0.1:8003
    max_batch_size: 256

listeners:
  # Db2 for i and IBM's own applications send some calls without a key.
  - {port: 8081, tenant: acme, lane: background, default_model: granite}

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
    share: 2
    limits:
      interactive: {tokens_per_minute: 200000, max_concurrent_requests: 32}
  globex:
    keys:
    models: [granite]
