"""`offload`, in two stages: on the jaxpr for what changes values, and on StableHLO for prices."""
