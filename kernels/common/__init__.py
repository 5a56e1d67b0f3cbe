"""What the kernels of all ops share."""
