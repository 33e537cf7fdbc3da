"""How an agent acts."""
