"""DirectML's operator descriptions, as a table over our operators."""
