# A synthetic hour: a portal's chats over a few system prompts, beside a batch of long documents.
#   spyre-gateway plan --config config/retrieval.yaml --workload config/workloads/office.yaml
traffic:
  - tenant: acme
    count: 360
    per_s: 0.1
    prompt_tokens: [600, 1500]
    output_tokens: [30, 200]
    prefix_tokens: 512
    prefixes: 4
  - tenant: globex
    lane: background
    count: 60
    per_s: 0.017
    prompt_tokens: [2000, 7000]
    output_tokens: [100, 500]
