"""Agreement among the processes of a `jax.distributed` run. It runs on the consumer's thread."""
