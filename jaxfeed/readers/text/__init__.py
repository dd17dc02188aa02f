"""Text, JSON Lines and CSV."""
