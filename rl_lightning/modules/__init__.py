"""The algorithms, one LightningModule each."""
