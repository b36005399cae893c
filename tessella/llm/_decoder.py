"""The decoder. It gives the logits, and its trace gives the cycles.

On a mesh it is one chip's program. The scopes are the parts that cycles are counted under.

There is only this one, with its repeating layers under `scan`. It is written on the steps of
`DecoderKernels`, which are plain JAX, and `Model`, `GPT2` and an `Executor` run it on those.

`port/` has the same steps as the chip's kernels: `ts.matmul` and the norms, and for paging, which
has no public function, the plain step bound to ttnn's kernel. It tells `offload` where results go,
and what lies between steps is ordinary JAX. `values="chip"` and `tessella compare` run the port.
`estimate` and an executor's `cycles` trace it from shapes, on an abstract mesh. A step's context
changes only its attention, so an executor traces each program once, and times that kernel again
for each context.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._textbook import ACTIVATIONS
from tessella.llm._attention import Places, Scoring, attend_in_full, soft_capped
from tessella.llm._kernels import COLUMNS, ROWS, DecoderKernels, Maker, Weights
from tessella.llm.architectures._description import DecoderLayer, DecoderStage
from tessella.ops.collective._programs import Kind

part = jax.named_scope


def hidden_states(
    kernels: DecoderKernels,
    weights: Weights,
    tokens: jax.Array,
    places: Places,
    pools: Any = (),
    stages: tuple[DecoderStage, ...] = (),
) -> tuple[jax.Array, Any]:
    """The last norm's result for [rows, length] tokens, and the cache's pools after them.

    Args:
        places: where columns share the rows, of this chip's alone.
        stages: how the layers' weights are stacked, if not as the architecture's.
    """
    with part("embedding"):
        h = kernels.placed(_embedded(kernels, weights, tokens, places))
        tables = {rope: kernels.tables(rope, places) for rope in kernels.shapes.ropes}
    with part("norms"):
        y = _for_every_row(kernels, kernels.norm(weights["first norm"], h))
    carried = h, y, pools, np.int32(0)

    def run(pattern: tuple[DecoderLayer, ...], carried: Any, own: Any) -> tuple[Any, None]:
        for layer, (index, w) in zip(pattern, own, strict=True):
            turns = tables[layer.rope] if layer.rope else ()
            carried = _Block(kernels, layer, w, index, places, turns)(*carried)
        return carried, None

    for stage, stacks in zip(stages or kernels.shapes.stages, weights["layers"], strict=True):
        step = functools.partial(run, stage.pattern)
        own = [(np.array(stage.indices(i), np.int32), w) for i, w in enumerate(stacks)]
        if stage.repeats > 1:
            carried, _ = jax.lax.scan(step, carried, own)
        else:
            carried, _ = step(carried, [(index[0], w) for index, w in own])
    return kernels.resumed(carried[1]), carried[2]


def logits_of(kernels: DecoderKernels, weights: Weights, y: jax.Array) -> jax.Array:
    """Over this chip's part of the padded vocabulary."""
    with part("head"):
        y = kernels.shared("all_gather", y, COLUMNS, made_by="residual")
        logits = kernels.linear(y, weights["head"], None, "head", "head")
        return soft_capped(logits, kernels.shapes.logit_cap)


def _for_every_row(kernels: DecoderKernels, y: jax.Array) -> Any:
    if not kernels.spreads_residual:
        return y
    return kernels.shared("all_gather", y, ROWS, made_by="residual")


def _embedded(
    kernels: DecoderKernels, weights: Weights, tokens: jax.Array, places: Places
) -> jax.Array:
    h, shapes = kernels.lookup(weights["words"], tokens, "fill"), kernels.shapes
    if h.shape[-1] * kernels.parts(COLUMNS) < shapes.width and not kernels.spreads_residual:
        h = kernels.shared("all_gather", h, ROWS)
    if shapes.embedding_scale != 1:
        h *= shapes.embedding_scale
    if shapes.has_learned_positions:
        h += kernels.lookup(weights["positions"], places.positions, "clip")
    return h


@dataclasses.dataclass
class _Block:
    kernels: DecoderKernels
    layer: DecoderLayer
    weights: Weights
    index: Any
    places: Places
    tables: Any

    def __call__(self, h: jax.Array, y: jax.Array, pools: Any, turn: Any) -> Any:
        """From the residual and its norm, to the next layer's."""
        kernels = self.kernels
        h, y = kernels.resumed(h), kernels.resumed(y)
        self.weights, turn = kernels.prefetched(self.weights, turn, y)
        attended, pools = self._attention(y, pools)
        h, y = self._added(h, attended, "matmul", "attention post norm", "mlp norm")
        mixed = self._experts(y) if self.layer.experts else self._mlp(y, self.weights)
        maker: Maker = "residual" if self.layer.experts else "matmul"
        turn = kernels.after(turn, y)
        return *self._added(h, mixed, maker, "mlp post norm", "next norm"), pools, turn

    def _added(
        self, h: jax.Array, partial: jax.Array, maker: Maker, post_norm: str, norm: str
    ) -> Any:
        kernels, weights = self.kernels, self.weights
        summing: Kind = "reduce_scatter" if kernels.spreads_residual else "all_reduce"
        x = kernels.shared(summing, partial, ROWS, made_by=maker)
        with part("norms"):
            x = kernels.norm(weights[post_norm], x) if post_norm in weights else x
            h, y = kernels.norm(weights[norm], h, x)
        return h, _for_every_row(kernels, y)

    def _linear(self, x: jax.Array, name: str, weights: Weights | None = None) -> jax.Array:
        """Each chip that has a part of K adds its share of the bias."""
        weights, matrix = weights or self.weights, self.kernels.shapes.matrices(self.layer)[name]
        bias = weights.get(f"{name} bias")
        sharers = self.kernels.parts(ROWS if name in ("out", "down") else COLUMNS)
        with part("attention matmuls" if name in ("qkv", "out") else "mlp matmuls"):
            bias = bias / sharers if bias is not None and sharers > 1 else bias
            return self.kernels.linear(x, weights[name], bias, name, matrix.group)

    def _attention(self, y: jax.Array, pools: Any) -> tuple[jax.Array, Any]:
        kernels, shapes, w, places = self.kernels, self.kernels.shapes, self.weights, self.places
        shares_rows = len(places.positions) < len(y)
        qkv = self._linear(y, "qkv")
        summing: Kind = "reduce_scatter" if shares_rows else "all_reduce"
        qkv = kernels.shared(summing, qkv, COLUMNS, 0, made_by="matmul")
        with part("attention"):
            q, k, v = kernels.split_heads(qkv)
        if shapes.has_head_norms:
            with part("norms"):
                q, k = kernels.head_norm(w["q norm"], q), kernels.head_norm(w["k norm"], k)
        if self.tables:
            with part("attention"):
                q, k = (kernels.rotated(x, *self.tables) for x in (q, k))
        with part("kv cache"):
            new = zip((k, v), pools, strict=False)
            pools = tuple(kernels.written(x, pool, self.index, places) for x, pool in new)
        with part("attention"):
            scoring = Scoring(shapes.score_scale, shapes.score_cap, self.layer.window)
            sinks = [w["sinks"]] if shapes.has_sinks else []
            if pools:
                mixed = kernels.attended(scoring, q, pools, self.index, places, *sinks)
            else:
                mixed = attend_in_full(scoring, q, k, v, *sinks)
            mixed = kernels.join_heads(mixed)
        if shares_rows:
            mixed = kernels.shared("all_gather", mixed, COLUMNS, 0)
        return self._linear(mixed, "out"), pools

    def _mlp(self, x: jax.Array, weights: Weights) -> jax.Array:
        kernels, shapes, gate = self.kernels, self.kernels.shapes, None
        if shapes.is_gated:
            gate = self._linear(x, "gate", weights)
            gate = kernels.shared(
                "reduce_scatter", gate, COLUMNS, made_by="matmul", may_overlap=True
            )
        up = self._linear(x, "up", weights)
        up = kernels.shared("reduce_scatter", kernels.after(up, gate), COLUMNS, made_by="matmul")
        with part("activation"):
            if gate is None:
                hidden = ACTIVATIONS[shapes.activation](up)
            elif shapes.clamped_gate:
                slope, limit = shapes.clamped_gate
                gate = jnp.minimum(gate, limit)
                hidden = gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)
            else:
                hidden = ACTIVATIONS[shapes.activation](gate) * up
        return self._linear(kernels.shared("all_gather", hidden, COLUMNS), "down", weights)

    def _experts(self, y: jax.Array) -> jax.Array:
        """A few tokens each read their own experts. More go through all, as the vendor's do."""
        kernels, count, active = (
            self.kernels,
            self.layer.experts,
            self.kernels.shapes.active_experts,
        )
        scores = kernels.shared("all_reduce", self._linear(y, "router"), COLUMNS, made_by="matmul")
        with part("routing"):
            x, scores = y.reshape(-1, y.shape[-1]), scores.reshape(-1, count)
            if kernels.shapes.normalises_routing:
                best, experts = jax.lax.top_k(scores, active)
                shares = jax.nn.softmax(best)
            else:
                shares, experts = jax.lax.top_k(jax.nn.softmax(scores), active)
            if len(x) * active < count:
                own = (name for name in self.weights if name.startswith(("gate", "up", "down")))
                weights = {name: kernels.chosen(self.weights[name], experts.T) for name in own}
                inputs, shares = jnp.tile(x, (active, 1))[:, None], shares.T
            else:
                weights, inputs = self.weights, jnp.broadcast_to(x, (count, *x.shape))
                is_chosen = experts.T[None] == np.arange(count, dtype=np.int32)[:, None, None]
                shares = jnp.where(is_chosen, shares.T[None], 0).sum(1)
            results = self._mlp(inputs, weights).reshape(-1, *x.shape)
            return kernels.placed((results * shares[..., None]).sum(0).reshape(y.shape))
