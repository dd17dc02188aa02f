"""What rows and columns are made of: trees, specs, and the conversions between them."""
