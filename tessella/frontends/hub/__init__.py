"""Reads Hugging Face checkpoints, by name or from a folder, for the commands and for `llm`.

Only JSON, vocabularies and safetensors are read, and only Transformers' own classes are built from
them. So nothing is unpickled, and no model's own code runs. `_models`, `_inputs` and `_samples`
need the `torch` extra.
"""
