"""Exact, deterministic top-k."""
