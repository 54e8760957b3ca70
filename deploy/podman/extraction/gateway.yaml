# IBM's entity extraction setup, on one card. Edits take effect without a restart.
server:
  # Inside the container. The unit's PublishPort lines decide who can reach them.
  host: 0.0.0.0
  admin_host: 0.0.0.0
  admin_keys: [{file: /run/secrets/spyre-admin-key}]

engines:
  - name: extraction
    model: granite
    url: http://spyre-engine-extraction:8000
    api_key: {file: /run/secrets/spyre-engine-key}
    max_batch_size: 16

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
