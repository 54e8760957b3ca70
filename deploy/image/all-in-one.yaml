# For the `all-in-one` image, where the gateway starts the engine.
server:
  # Inside the container. What is published decides who can reach them.
  host: 0.0.0.0
  admin_host: 0.0.0.0
  admin_keys: [{file: /run/secrets/spyre-admin-key}]

engines:
  - name: extraction
    model: granite
    plugin: "2"
    max_model_len: 3072
    max_batch_size: 16
    world_size: 1
    launch:
      command: /opt/app-root/spyre_entrypoint.sh  # the image's own way to start vLLM
      model_path: /models/granite-3.3-8b-instruct

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
