"""The fluent classes and functions with which users build plans."""
