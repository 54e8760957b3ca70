# The gateway's configuration, but for its engines. Edits take effect without a restart.
server:
  host: 0.0.0.0
  admin_host: 0.0.0.0  # a NetworkPolicy closes it
  admin_keys: [{file: /etc/spyre-keys/admin}]

tenant_defaults:
  limits:
    # A chat without max_tokens reserves the whole context, and 15 of those fill the retrieval
    # engine.
    interactive: {default_max_tokens: 2048}

tenants:
  acme:
    keys:  # add the line that `spyre-gateway keys new acme` prints
