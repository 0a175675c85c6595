"""Plumbing that knows nothing of watches."""
