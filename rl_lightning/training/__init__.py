"""`RLModule`, its loops and updates, checkpoints, and all that touches the insides of Lightning."""
