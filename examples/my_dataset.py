"""Your own data set, with a folder for each camera: corridor/cam1/p07_slow1/0001.png.

gaitformer prepare corridor data/corridor --plugin examples/my_dataset.py
gaitformer train --config casiab-small --data data/corridor --out runs/c --plugin examples/my_dataset.py
gaitformer eval runs/c --data data/corridor --plugin examples/my_dataset.py
"""

import gaitformer


@gaitformer.register("dataset", "corridor")
class Corridor(gaitformer.Dataset):
    layout = r"cam(?P<view>\d)/(?P<subject>p\d+)_(?P<condition>slow\d|bag\d)"
    protocol = gaitformer.CrossView(gallery="slow1", probes={"Slow": "slow2", "Bag": r"bag\d"})

    def split(self, subjects: set[str]) -> tuple[set[str], set[str]]:
        """Test on every third subject, and train on the others."""
        test = {name for name in subjects if int(name[1:]) % 3 == 0}
        return subjects - test, test
