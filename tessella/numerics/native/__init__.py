"""Compiles expressions to machine code for the host, which XLA calls through its FFI.

It runs the chip's `Arithmetic` on an ALU whose values are LLVM vectors, so running it writes the
kernel. `ops/rows/_host.py` decides, when an op is lowered, whether to do so.

- A block of up to 16 rows goes through every pass while it is in cache. Their statistics are one
  vector, so they share the cost of the exact root.
- A sum's lanes are the chip's, whatever the processor's vectors.
- Threads of XLA's pool each have a share of the blocks, and then take what is left of the
  others'. Rows that add into one lane of a column sum go to one thread, in order,
  so the number of threads changes no bit.
- A program names its kernel by a hash of the source. That lets JAX's persistent cache serve a new
  process, which has made the kernel again while lowering.
- The FFI handler spells out the structs of jaxlib's `xla/ffi/api/c_api.h`. Compare them with a new
  release's header before adding its version to `FFI_VERSIONS`.
"""
