"""The arithmetic of LayerNorm and of its derivatives."""

import functools
import operator

from tessella.kernels._request import NormRequest
from tessella.numerics._expression import (
    Extent,
    Node,
    column_sum,
    constant,
    copy,
    operand,
    rounded,
    row_mean,
    rsqrt,
    shifted,
)


def extent_of(name: str) -> Extent:
    is_parameter = name.removeprefix("d") in ("gamma", "beta", "gate")
    return Extent.PER_COLUMN if is_parameter else Extent.FULL


def norm_results(request: NormRequest) -> list[tuple[Node, str]]:
    """The expression and dtype of each of the request's results."""
    norm = _Norm(request)
    nodes = {"forward": norm.forward, "tangent": norm.tangent, "backward": norm.backward}
    by_name = nodes[request.mode]()
    return [(by_name[name], dtype) for name, dtype in request.results]


class _Norm:
    """The derivatives compute the statistics again, so the forward kernel saves nothing."""

    def __init__(self, request: NormRequest) -> None:
        self.given = {n: operand(n, extent_of(n), dtype) for n, dtype in request.operands}
        self.h = x = self.given["x"]
        if "residual" in self.given:
            self.h = rounded(x + self._times(self.given["residual"], "gate"), x.dtype)
        self.centred = self.h - row_mean(self.h)
        self.rstd = rsqrt(row_mean(self.centred * self.centred) + constant(request.eps))
        self.normalised = self.centred * self.rstd

    def forward(self) -> dict[str, Node]:
        y = self._times(self.normalised, "gamma")
        return {"h": self.h, "y": shifted(y, self.given["beta"]) if "beta" in self.given else y}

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
            results["dh"] = _computed(dh)
            dy_terms.append(self._times(self._through_statistics(dh), "gamma"))
        if "dgamma" in given:
            dy_terms.append(self.normalised * given["dgamma"])
        if "dbeta" in given:
            dy_terms.append(given["dbeta"])
        return results | {"dy": _computed(_total(dy_terms))}

    def backward(self) -> dict[str, Node]:
        given, results, dh_terms = self.given, {}, []
        if "dy" in given:
            results["dgamma"] = column_sum(given["dy"] * self.normalised)
            results["dbeta"] = column_sum(given["dy"])
            dh_terms.append(self._through_statistics(self._times(given["dy"], "gamma")))
        if "dh" in given:
            dh_terms.append(given["dh"])
        dh = _total(dh_terms)
        results["dx"] = results["dresidual"] = _computed(dh)
        if "gate" in given:
            results["dresidual"] = dh * given["gate"]
            results["dgate"] = column_sum(dh * given["residual"])
        return results

    def _through_statistics(self, change: Node) -> Node:
        """Applies the Jacobian of (h - mean) * rstd, which is its own transpose."""
        along_normalised = row_mean(change * self.centred) * self.rstd
        return (change - row_mean(change) - self.normalised * along_normalised) * self.rstd

    def _times(self, node: Node, parameter: str) -> Node:
        return node * self.given[parameter] if parameter in self.given else node


def _total(terms: list[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def _computed(node: Node) -> Node:
    return copy(node) if node.operation == "input" else node
