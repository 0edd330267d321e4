"""Operations on feature maps: the stem, norms, shortcuts and pools."""
