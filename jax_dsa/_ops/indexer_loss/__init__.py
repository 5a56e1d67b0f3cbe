"""The KL divergence from attention to the indexer, which teaches the indexer where attention looks.

The target is the mean of the heads' softmaxes. The slope of the loss in a key's score is the
indexer's softmax less the target.
"""
