"""How far a model on the chip is from float32, and the fastest policy that is close enough."""
