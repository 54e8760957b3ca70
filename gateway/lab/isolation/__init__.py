"""`verify-isolation`: whether one tenant can sense the prompts that another has cached."""
