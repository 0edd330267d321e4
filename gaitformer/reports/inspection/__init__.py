"""The page of `gaitformer inspect`: what is wrong with walks, which probes fail, and pictures of both."""
