"""What every layer shares: errors, element types, integer expressions and counters."""
