"""The run folder, its tensor files, and the record of whom it was trained on."""
