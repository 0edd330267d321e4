"""From folders to labelled walks: finding, labelling, splitting and storing them."""
