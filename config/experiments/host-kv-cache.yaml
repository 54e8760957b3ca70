# Stock engines only. The documents must outgrow the GPU's own cache and fit in the host's:
# these come to about 500,000 tokens, or 77 GiB of Granite 8B's keys and values.
hypothesis: A host KV cache halves the wait for a question about a document that the GPU has evicted.
owner: Platform team
threshold: {metric: ttft_p50, lane: interactive, cache: warm, improves_by: 0.5}
stop: {max_error_rate: 0.01, max_duration_s: 10800}

config: engines/gpu.yaml
change: {host_kv_cache_gib: 128}

repeats: 4
generation: {max_tokens: 64, temperature: 0}
traffic:
  - {tenant: acme, count: 40, words: [5000, 8000], per_s: 0.3}
  - {tenant: globex, count: 20, words: [2500, 4000], per_s: 0.15, language: ro}
  - {tenant: initech, count: 30, words: [50, 300], per_s: 0.2, repeated: false}
