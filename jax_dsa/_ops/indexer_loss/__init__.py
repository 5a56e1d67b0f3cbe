"""The KL divergence from attention to the indexer, which teaches the indexer where attention looks.

A key's `attention` is the sum of its weights in all heads, and the target is that, normalised over
the keys. The slope of the loss in a key's score is the indexer's softmax less the target.
"""
