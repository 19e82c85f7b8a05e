"""Linux. These modules can be imported anywhere. Elsewhere /proc reads as empty, and the other calls fail."""
