"""A causal transformer over a paged cache, written once for every engine."""
