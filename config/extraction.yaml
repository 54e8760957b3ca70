# IBM's entity extraction setup: Granite 8B on one card, for short prompts.
state_dir: ../state

engines:
  - name: extraction
    model: granite
    max_model_len: 3072
    max_batch_size: 16
    world_size: 1
    launch:
      model_path: /models/granite-3.3-8b-instruct

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
