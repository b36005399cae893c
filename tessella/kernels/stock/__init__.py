"""The vendors' own kernels, as tile programs.

They run on the same engine and costs as the fused kernels, but have no addresses and carry no data.
"""
