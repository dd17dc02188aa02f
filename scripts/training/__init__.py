"""The model and the text that the launch script trains on."""
