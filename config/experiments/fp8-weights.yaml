# Spyre. FP8 weights bring an FP8 KV cache with them.
hypothesis: FP8 weights make answers at least 15% quicker, with no facts lost.
owner: Platform team
threshold: {metric: total_p50, lane: interactive, cache: cold, improves_by: 0.15, max_quality_drop: 0.01}
stop: {max_error_rate: 0.01, max_duration_s: 14400}

config: ../extraction.yaml
change: {launch.model_path: /models/granite-3.3-8b-instruct-FP8}

repeats: 5
generation: {max_tokens: 96, temperature: 0}
traffic:
  - {tenant: acme, count: 16, words: [100, 800], per_s: 0.1, shared_words: 100, repeated: false}
  - {tenant: globex, count: 8, words: [100, 500], per_s: 0.05, language: ro}
  - {tenant: initech, count: 8, words: [1200, 1900], lane: background, repeated: false}
