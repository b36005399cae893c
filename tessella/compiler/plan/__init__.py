"""The plan: the program that an offloaded function becomes.

`_ir` has its records. The clock prices a plan, `_footprint` adds up its memory, `_printing` lists
it, `_verifying` checks that it is well formed, and `_evaluating` runs it.
"""
