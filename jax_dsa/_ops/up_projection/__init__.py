"""Latent attention's product of each head with its own part of the up-projection."""
