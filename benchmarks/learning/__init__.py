"""Each system must reach its mark, and its ablation must not."""
