"""Running plans on the buffers of a caller."""
