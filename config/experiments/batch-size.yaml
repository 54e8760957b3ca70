# On Spyre cards, keep to the plugin's supported shapes: `spyre-gateway plan` names them.
hypothesis: Twice the seats finish a pile of documents at least 15% sooner.
owner: Platform team
threshold: {metric: total_p95, lane: background, cache: cold, improves_by: 0.15}
stop: {max_error_rate: 0, max_duration_s: 3600, max_ttft_s: 300}

config: engines/cpu.yaml
baseline: {max_batch_size: 4}
change: {max_batch_size: 8}

repeats: 4
generation: {max_tokens: 64, temperature: 0}
traffic:
  - {tenant: globex, count: 8, words: [60, 200], lane: background, repeated: false}
  - {tenant: initech, count: 8, words: [30, 80], lane: background, language: ro, repeated: false}
  - {tenant: acme, count: 4, words: [20, 60], per_s: 0.2, shared_words: 40, repeated: false}
