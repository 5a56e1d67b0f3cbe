"""Times jax_dsa beside its peers. See docs/performance/benchmarks.md."""
