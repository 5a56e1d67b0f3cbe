"""The ops, a folder each. In each folder, `api.py` checks the arguments, `routes.py` lists the ways
to compute the op, and `reference.py` defines it in plain JAX.
"""
