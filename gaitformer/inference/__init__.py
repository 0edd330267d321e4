"""Using a trained run: embedding, evaluating, identifying and exporting."""
