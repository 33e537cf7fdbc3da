"""A player, and an observer that pays for what it shows the player."""
