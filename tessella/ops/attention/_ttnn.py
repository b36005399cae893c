"""Its ttnn call."""
