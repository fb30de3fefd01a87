"""Long runs under a periodic drive, by powers of one period's map."""
