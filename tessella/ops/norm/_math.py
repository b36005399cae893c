"""The arithmetic of LayerNorm and RMSNorm, and of their derivatives.

With `d = h - mean(h)`, `n = d * rstd` and `g = dy * gamma`, the backward kernel computes:

    dx     = ((g - mean(g)) - n * (mean(g * d) * rstd)) * rstd + dh
    dgamma = sum over rows of dy * n         dbeta = sum over rows of dy
    dgate  = sum over rows of dx * residual  dresidual = dx * gate

RMSNorm leaves out `mean(g)`. A sum over rows uses the same lanes and order as a sum along one, over
the chip's rows in row-major order.

With `axis_name`, each of n chips takes the mean `m[i]` of its own columns, and `v[i] = M2 / count`
about that mean. The counts are equal, so Chan, Golub and LeVeque's merge is:

    mean     = m[0] + sum(m[i] - m[0]) * float32(1 / n)
    variance = sum(v[i] + (m[i] - mean)^2) * float32(1 / n)

Up to four terms are added in order, and more by halves. Every chip gets the same statistics.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from tessella.numerics import _expression as ex
from tessella.numerics._expression import Extent, Node, constant, operand

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm


def norm_results(op: Norm) -> dict[str, list[Node]]:
    """The expression of each of the op's results. A kcat operand has three."""
    norm = _MergedNorm(op) if op.phase == "merge" else _Norm(op)
    nodes = {"forward": norm.forward, "tangent": norm.tangent, "backward": norm.backward}
    by_name = nodes[op.mode]() | norm.statistics

    def stored(name: str) -> list[Node]:
        node = by_name[name]
        if name == "y" and op.kcat_pages:
            high = ex.rounded(node, op.device._matmul_dtype)
            return [high, high, node - high]
        return [ex.transposed(node) if op.is_transposed(name) else node]

    return {name: stored(name) for name, _ in op.outputs}


def shared_statistics(merge: Norm) -> list[str]:
    """Which statistics the merge phase reads from every chip."""
    nodes = ex.ancestry(node for parts in norm_results(merge).values() for node in parts)
    names = (n.name for n in nodes if n.operation == "input" and n.extent == Extent.PER_ROW)
    return list(dict.fromkeys(name.partition(" ")[0] for name in names))


class _Norm:
    """The derivatives compute the statistics again, so the forward kernel saves nothing."""

    def __init__(self, op: Norm) -> None:
        self.request = op
        self.statistics: dict[str, Node] = {}
        self.given = given = {n: operand(n, op.extent_of(n), dtype) for n, dtype in op.inputs}
        given |= {name: ex.transposed(given[name]) for name in given if op.is_transposed(name)}
        if op.zero_centered_gamma and "gamma" in given:
            given["gamma"] += constant(1)
        self.h = x = given["x"]
        if "residual" in given:
            self.h = ex.named("h", ex.rounded(x + self._times(given["residual"], "gate"), x.dtype))
        self.centred = self.h
        if op.subtracts_mean:
            self.centred = ex.named("centred", self.h - self._mean("mean", self.h))
        variance = self._mean("variance", self.centred * self.centred)
        self.rstd = ex.named("rstd", ex.rsqrt(variance + constant(op.eps)))
        self.normalised = ex.named("normalised", self.centred * self.rstd)

    def forward(self) -> dict[str, Node]:
        y = self._times(self.normalised, "gamma")
        return {"h": self.h, "y": ex.shifted(y, self.given["beta"]) if "beta" in self.given else y}

    def tangent(self) -> dict[str, Node]:
        given, results, dh_terms, dy_terms = self.given, {}, [], []
        if "dx" in given:
            dh_terms.append(given["dx"])
        if "dresidual" in given:
            dh_terms.append(self._times(given["dresidual"], "gate"))
        if "dgate" in given:
            dh_terms.append(given["residual"] * given["dgate"])
        if dh_terms:
            dh = _total(dh_terms)
            results["dh"] = ex.computed(dh)
            dy_terms.append(self._times(self._through_statistics(dh), "gamma"))
        if "dgamma" in given:
            dy_terms.append(self.normalised * given["dgamma"])
        if "dbeta" in given:
            dy_terms.append(given["dbeta"])
        return results | dict.fromkeys(("dy", "dy again"), ex.computed(_total(dy_terms)))

    def backward(self) -> dict[str, Node]:
        given, results, dh_terms = self.given, {}, []
        if dy_terms := [given[name] for name in ("dy", "dy again") if name in given]:
            dy = _total(dy_terms)
            results["dgamma"] = ex.column_sum(dy * self.normalised)
            results["dbeta"] = ex.column_sum(dy)
            dh_terms.append(self._through_statistics(self._times(dy, "gamma")))
        if "dh" in given:
            dh_terms.append(given["dh"])
        dh = _total(dh_terms)
        results["dx"] = results["dresidual"] = ex.computed(dh)
        if "gate" in given:
            results["dresidual"] = dh * given["gate"]
            results["dgate"] = ex.column_sum(dh * given["residual"])
        return results

    def _through_statistics(self, change: Node) -> Node:
        """Applies the Jacobian of (h - mean) * rstd, which is its own transpose."""
        along_normalised = self._mean("covariance", change * self.centred) * self.rstd
        if self.request.subtracts_mean:
            change -= self._mean("mean_change", change)
        return (change - self.normalised * along_normalised) * self.rstd

    def _mean(self, name: str, terms: Node) -> Node:
        self.statistics[name] = ex.named(name, ex.row_mean(terms))
        return self.statistics[name]

    def _times(self, node: Node, parameter: str) -> Node:
        return node * self.given[parameter] if parameter in self.given else node


class _MergedNorm(_Norm):
    """Takes each mean from the chips' own, as Chan, Golub and LeVeque (1979) merge variances.

    Every chip has the same count, so its M2 travels as M2 / count. Each was taken about the chip's
    own mean and is moved to the common one, so nothing cancels.
    """

    def __init__(self, op: Norm) -> None:
        self._share = constant(1 / op.chips)
        self._parts = functools.cache(
            lambda name: [
                operand(f"{name} {chip}", Extent.PER_ROW, "float32") for chip in range(op.chips)
            ]
        )
        self._offsets: list[Node] = []
        super().__init__(op)

    def _mean(self, name: str, terms: Node) -> Node:
        parts = self._parts(name)
        if name == "mean":
            mean = parts[0] + _total([part - parts[0] for part in parts[1:]]) * self._share
            self._offsets = [part - mean for part in parts]
            return mean
        if self._offsets and name != "mean_change":
            factors = self._offsets if name == "variance" else self._parts("mean_change")
            parts = [p + o * f for p, o, f in zip(parts, self._offsets, factors, strict=True)]
        return _total(parts) * self._share


def _total(terms: list[Node]) -> Node:
    """Adds in order, or by halves if there are many, which keeps the graph shallow."""
    if len(terms) > 4:
        return _total(terms[: len(terms) // 2]) + _total(terms[len(terms) // 2 :])
    return functools.reduce(operator.add, terms)
