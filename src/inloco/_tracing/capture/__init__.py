"""Seeing what a traced function reads besides its arguments: globals, closures, attributes and items.

A private copy of its code hands every operation to a `Watch`. The objects that it handles stay the real
ones, and an array from outside gets a stand-in only where it is used.
"""
