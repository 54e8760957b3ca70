"""Who is calling: keys, cache salts and quotas."""
