"""Times jax_dsa beside its peers. See docs/benchmarks.md."""
