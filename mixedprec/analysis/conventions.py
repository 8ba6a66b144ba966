"""What the reports assume of how models are written."""

# The least that people write for "minus infinity": -1e9, also once bfloat16 has rounded it.
MASK_VALUE = -9.9e8
