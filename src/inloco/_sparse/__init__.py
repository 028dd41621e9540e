"""Batched CSR matrices: their structure, conversions and operations."""
