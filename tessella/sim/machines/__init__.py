"""What each instruction costs on each family of chips."""
