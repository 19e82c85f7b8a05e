"""Findings about pandas calls. Each check first asks the cheapest question that can clear the call."""
