"""What releases have promised: their interface, and files in each stored format."""
