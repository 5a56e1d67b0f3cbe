"""The `"xla"` implementation: plain JAX in bounded memory, and the definition of each op."""
