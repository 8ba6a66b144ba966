"""`profile`: measure each value, record it through control flow, tell masks from faults."""
