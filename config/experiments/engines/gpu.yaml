# Stock vLLM on one GPU.
engines:
  - name: gpu
    model: granite
    platform: stock
    max_model_len: 16384
    max_batch_size: 32
    launch: {model_path: ibm-granite/granite-3.3-8b-instruct}
