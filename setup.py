"""Maps the two import packages to their folders. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["gaitformer", "gaitformer.*"]) + find_packages("kernels"),
    package_dir={"gaitformer": "gaitformer", "gait_kernels": "kernels/gait_kernels"},
    package_data={
        "gaitformer": [
            "config/presets/*.yaml",
            "training/grids/*.yaml",
            "reports/inspection/page.html",
            "py.typed",
        ],
        "gait_kernels": ["py.typed", "tuned.json"],
    },
)
