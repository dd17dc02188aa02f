"""Files that are arrays: `.npy`, raw tokens, and Megatron-LM's."""
