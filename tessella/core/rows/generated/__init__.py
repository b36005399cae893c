"""Tensix kernels that are generated from a row op's expressions, as a port runs them.

`_passes` cuts the expressions into passes along a row. `_routines` traces each pass's arithmetic
into the vector unit's instructions, and `_registers` fits those to its registers and counts them.
`_program` puts the routines in a tile program. The clock prices that program, the interpreter runs
it, and `tessella.porting` prints it as C++.
"""
