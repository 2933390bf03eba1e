"""Our CPU kernels: C++ in `src`, how it is built, and its loader. docs/kernels.md explains them."""
