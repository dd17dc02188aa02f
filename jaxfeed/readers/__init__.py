"""Files as rows, by format. Each format can be indexed, or scanned from front to back."""
