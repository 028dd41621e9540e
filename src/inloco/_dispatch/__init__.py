"""The path of a call: jitted functions, programs and bindings, and the traces and plans that they reuse."""
