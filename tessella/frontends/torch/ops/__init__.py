"""The table: a rule in JAX for each ATen op that torch should not decompose.

A rule takes the type of the op's result, as `y`, and then the op's own arguments. The caller casts
what it returns to that type, and checks the shape. None stands for a result that it cannot give.
Rules spell norms, attention and activations as the compiler's patterns know them.
"""

from tessella.frontends.torch.ops import (  # noqa: F401 (they register their rules)
    _elementwise,
    _indexing,
    _layers,
    _reductions,
    _shapes,
    _windows,
)
from tessella.frontends.torch.ops._table import Known, rule_for, staged

__all__ = ["Known", "rule_for", "staged"]
