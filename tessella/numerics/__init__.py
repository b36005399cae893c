"""The chips' arithmetic. Internal."""
