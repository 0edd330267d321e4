"""From embeddings to results: distances, protocols, and their tables and files."""
