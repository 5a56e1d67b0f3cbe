"""DeepSeek sparse attention for JAX."""
