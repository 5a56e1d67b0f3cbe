"""C++ and CUDA handlers for XLA FFI, and the code that builds and loads them."""
