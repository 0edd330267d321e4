"""The paper's figures, from a run or from saved results."""
