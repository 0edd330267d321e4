"""From footage to walks: decoding, segmenters, and following each person through the picture."""
