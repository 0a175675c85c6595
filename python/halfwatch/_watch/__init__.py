"""Watches, and how they follow work into threads and processes."""
