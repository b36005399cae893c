"""Compiles expressions to machine code for the host, which XLA calls through its FFI."""
