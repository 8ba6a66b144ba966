"""Rewrites of a traced program, each a subclass of the one interpreter."""
