"""Everything about silhouettes: finding, decoding, cleaning, aligning, storing, splitting and sampling."""
