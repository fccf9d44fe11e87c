"""From CUDA C++ to machine code. Nothing here needs a driver."""
