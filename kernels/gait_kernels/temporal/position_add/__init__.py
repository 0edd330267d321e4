"""The periodic position add of AFPE (Eq. 4)."""
