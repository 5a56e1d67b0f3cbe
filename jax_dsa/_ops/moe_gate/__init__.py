"""Expert gating: top-k routing, and DeepSeek-V4's routing by token id."""
