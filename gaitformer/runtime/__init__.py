"""Devices, processes, the console, safe files, profiling and CUDA graphs."""
