"""`jit`: signatures, the LRU, and the shortcut's decisions."""
