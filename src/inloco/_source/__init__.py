"""Kernel IR as C text, which CUDA and OpenCL both compile."""
