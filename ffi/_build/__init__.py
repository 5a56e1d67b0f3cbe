"""Compiles the native libraries, caches them, and registers their handlers with XLA."""
