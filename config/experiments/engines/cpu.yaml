# Real vLLM and the real Spyre scheduler, with a small model on the CPU (the `engine` extra).
engines:
  - name: cpu
    model: small
    max_model_len: 1024
    max_batch_size: 4
    chunk_tokens: 128
    launch: {model_path: HuggingFaceTB/SmolLM2-135M-Instruct, cpu: true}

lanes:
  interactive: {max_wait_s: 120}  # a CPU is slow
