"""Arithmetic, small linear algebra, local float64, and the workarounds that XLA needs."""
