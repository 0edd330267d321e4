"""One walk's pixels: decoding, binarising, clean-up and alignment."""
