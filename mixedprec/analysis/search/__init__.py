"""`sweep` and `tune`: one executable in which each layer picks its format at run time."""
