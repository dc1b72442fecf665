"""The reference's answers, and the measurement of others against them."""
