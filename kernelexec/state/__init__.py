"""A session's states, and the store that keeps them. The code here blocks, and knows nothing of kernels."""
