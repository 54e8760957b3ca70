# Stock engines only. On Spyre the cache follows the weights: see fp8-weights.yaml.
hypothesis: An FP8 KV cache holds twice the documents, so a pile of them ends 15% sooner, with no facts lost.
owner: Platform team
threshold: {metric: total_p95, lane: background, cache: cold, improves_by: 0.15, max_quality_drop: 0.01}
stop: {max_error_rate: 0.01, max_duration_s: 7200}

config: engines/gpu.yaml
baseline: {kv_cache_dtype: auto}
change: {kv_cache_dtype: fp8}

repeats: 5
generation: {max_tokens: 128, temperature: 0}
traffic:
  - {tenant: globex, count: 40, words: [4000, 9000], lane: background, repeated: false}
  - {tenant: initech, count: 20, words: [2000, 4500], lane: background, language: ro}
  - {tenant: acme, count: 30, words: [50, 400], per_s: 0.5, shared_words: 300, repeated: false}
