"""Models that take images: their fidelity on real photos, and their speed beside the peers."""
