"""What runs leave on disk, read back as curves, tables and figures. Nothing here loads PyTorch."""
