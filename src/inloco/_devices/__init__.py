"""GPUs: their memory, arrays and drivers. Nothing here knows of graphs or plans."""
