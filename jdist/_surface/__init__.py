"""Layer 4: what users call."""
