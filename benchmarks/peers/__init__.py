"""Adapters for the libraries that we are timed against. All of them are optional installs.

Each adapter takes torch tensors, does its untimed set-up, and returns the call to time.
"""

from pathlib import Path

library_folder = Path("build/peers")  # The runner's --libraries.
