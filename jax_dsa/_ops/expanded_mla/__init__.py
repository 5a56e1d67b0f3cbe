"""Latent attention in its expanded form, where each head has keys and values of its own."""
