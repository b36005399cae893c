"""Pieces that several ops' tile programs are built from."""
