"""A precision compiler for JAX."""
