"""JAX's arrays and transformations."""
