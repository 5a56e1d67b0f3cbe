"""What earlier releases promised: their public names, and the files that their users stored.

These tests use public names alone, so that no change to the library's layout needs to touch them.
The files in `v1/` are never written again: a test that fails on them has found a broken promise.
"""
