"""The layers, their configs and their caches."""
