"""The benchmark. docs/benchmarks.md has its method, and README.md says how to add a case.

run.py and gpu.py are the commands. cases.py says what is measured. measure.py times it, launches.py counts
and tunes its kernels, and commands.py times the command line and the data path. workers.py keeps one failure
from spoiling the rest, and report.py writes the results.
"""
