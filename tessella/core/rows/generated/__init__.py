"""Tensix kernels that are generated from a row op's expressions, as a port runs them.

`_passes` cuts the expressions into passes along a row, and `_rounds` gives each pass's pages their
slots in Dst. `_arithmetic` traces the pass into the instructions of `_vectors`, and `_registers`
fits those to the vector unit's registers and counts them. `_core` and `_teams` write the threads
around these routines, and `_program` shares them out over the cores. The clock prices that program,
the interpreter runs it, and `tessella.porting.kernels` prints it as C++.
"""
