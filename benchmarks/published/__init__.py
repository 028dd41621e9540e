"""Published models, real inputs for them, and what it means to match. The tests use these too."""
