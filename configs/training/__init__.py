"""The models, the text and the settings that the configs share."""
