# Small enough for a CPU. For your own engine, pass --config and lengthen the documents:
# Spyre saves time only on prompts of several chunks.
hypothesis: Prefix caching cuts the wait for a follow-up question about a document by at least 30%.
owner: Platform team
threshold: {metric: ttft_p50, lane: interactive, cache: warm, improves_by: 0.3}
stop: {max_error_rate: 0, max_duration_s: 1200}

config: engines/cpu.yaml
baseline: {prefix_caching: false}
change: {prefix_caching: true}

repeats: 3
return_to_baseline: false  # saves an engine start
generation: {max_tokens: 32, temperature: 0}
traffic:
  - {tenant: acme, count: 2, words: [260, 300]}
  - {tenant: globex, count: 1, words: [40, 60], language: ro}
  - {tenant: globex, count: 1, words: [30, 50], lane: background, repeated: false}
