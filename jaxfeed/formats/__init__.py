"""File formats: from bytes to records, and from records to columns. None knows of plans."""
