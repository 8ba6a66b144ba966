"""The one jaxpr interpreter; op names and opcodes; every difference between JAX versions."""
