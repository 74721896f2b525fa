"""Named weights and models: records, where they are kept, and which name has which."""
