"""`PaddingQueue`, through which producer threads feed a consumer."""
