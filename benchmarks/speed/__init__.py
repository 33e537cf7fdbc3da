"""Speed, as ratios against peers in the same run. See docs/measurements.md."""
