"""`sparse_mla` over quantized keys, and over several sets of keys under one softmax."""
