"""Reads published models: `config.json` and safetensors files."""
