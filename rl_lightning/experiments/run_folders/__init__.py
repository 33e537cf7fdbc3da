"""What a run writes into its folder: how it was made, how far it has come, and its logs."""
