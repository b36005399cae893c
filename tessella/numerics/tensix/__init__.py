"""The arithmetic of ttnn's kernels on Tensix, written once for any ALU. Internal."""
