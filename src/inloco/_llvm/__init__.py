"""The CPU back end: kernel IR to LLVM text, to object code, to position-independent images."""
