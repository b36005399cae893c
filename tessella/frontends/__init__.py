"""Brings models in from elsewhere: PyTorch's modules, and the Hugging Face hub's checkpoints.

Importing this package imports neither torch nor Transformers.
"""
