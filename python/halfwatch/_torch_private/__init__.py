"""All that leans on torch's private names. tests/python/torch_private fails if one moves."""
