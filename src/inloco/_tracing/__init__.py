"""The tracer: it runs a function on stand-ins, and keeps the graph that this makes."""
