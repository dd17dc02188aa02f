"""Where rows start from: memory, a user's own source, and files that are indexed or scanned."""
