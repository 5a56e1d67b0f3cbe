"""Triton kernels and their launchers, a folder for each op.

A folder's `__init__.py` says which calls its kernels take, and imports Triton only to run one.
"""
