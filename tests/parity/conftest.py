import sys

# From the checkout's root, transformers would take our `kernels/` for Hugging Face's package.
sys.modules["kernels"] = None
