"""Layer 1: placements and block geometry. Nothing here traces or communicates."""
