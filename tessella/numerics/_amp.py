"""A matmul as the IPU's AMP unit rounds it.

From the Tile Vertex ISA, 2.9: a pass takes 16 float16 terms or 8 of float32, its accumulators are
float32, and each product is rounded before it is added. Between passes the sums are in memory, in
their own format. The order within a pass is Tessella's.
"""

from tessella.numerics._alu import Alu, Values
from tessella.numerics._arithmetic import IpuArithmetic
from tessella.numerics._arrays import folded, padded


def amp_products(alu: Alu, a: Values, b: Values, *, operands: str, partials: str) -> Values:
    """Of [batch, M, K] by [batch, K, N], as float32."""
    terms, (batch, m, _), n = 8 if operands == "float32" else 16, a.shape, b.shape[2]
    a = padded(alu, a, 2, terms).reshape(batch, m, -1, terms, 1).transpose(2, 3, 0, 1, 4)
    b = padded(alu, b, 1, terms).reshape(batch, 1, -1, terms, n).transpose(2, 3, 0, 1, 4)

    def one_pass(sums: Values, a: Values, b: Values) -> Values:
        for k in range(terms):
            sums = alu.add(sums, alu.mul(a[k], b[k]))
        return alu.widen(IpuArithmetic(alu).narrow(sums, partials))

    return folded(alu, one_pass, alu.xp.zeros_like(a, shape=(batch, m, n)), [a, b])
