"""The passes of the second stage. Each takes a graph or a plan, and returns a new one.

`compiler/_second_stage.py` runs them in order.
"""
