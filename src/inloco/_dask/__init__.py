"""Calls on Dask arrays.

The function is traced at once, for the whole arrays. What goes to the workers is that graph, and not the
function, so they run exactly what was proved to split.
"""
