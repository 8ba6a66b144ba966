"""Reading and re-tracing jaxprs."""
