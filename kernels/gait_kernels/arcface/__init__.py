"""ArcFace: cross-entropy on scaled cosines, with an angular margin on the own class."""
