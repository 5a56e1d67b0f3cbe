"""The data that ops and kernels exchange: quantized vectors, pages, candidates and windows."""
