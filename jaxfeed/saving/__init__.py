"""`cache`, `save` and `load`: computed rows, kept on a disk or in a bucket."""
