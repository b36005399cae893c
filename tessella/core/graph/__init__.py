"""The graph that a function is read into, from a jaxpr or from StableHLO, and its passes."""
