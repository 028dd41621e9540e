"""What the compiler makes, as plain data, and the cache that keeps it."""
