"""`port`: prints a plan as a ttnn program, and writes the folder that runs it.

- `_capture` finds the offloaded call, with its plan and the names of its arguments.
- `_unrolling` follows the plan on the example. It gives a statement for each ttnn call, with the
  checksum of what that must give. `_calls` writes those, and the weights as it meets them.
- `_functions` groups the statements by the model's modules, and finds the layers that repeat.
- `_source` prints them, and `_folder` writes the files.
- `harness.py` is copied into each port. It runs there, with ttnn and without Tessella.
"""
