"""Long runs that measure speed and learning. The tests hold the quick checks."""
