"""Added packages: the host fetches wheels and runs none of their code, and the kernel unpacks them."""
