"""Prints generated kernels as the `kernels.py` of a port.

`launching.py` and the two headers are copied into that file. The rest is made from tile programs.
"""
