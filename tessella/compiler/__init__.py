"""`offload`, in two stages: on the jaxpr for what changes values, and on StableHLO for the plan.

The first stage runs before differentiation. It puts in the fused norms, binds fusions as `Priced`,
gives ops the chip's values, and wraps each scope that a policy overrides in a jit.

The second stage runs after vmap, grad, remat and dead-code elimination, and makes the `plan` by its
`passes`. It stays on StableHLO because an exported function has no jaxpr.
"""
