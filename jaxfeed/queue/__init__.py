"""The queue through which producer threads feed a consumer."""
