"""What `embed` and `identify` share."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from gaitformer.errors import SomeSkipped

if TYPE_CHECKING:
    from gaitformer.inference.recognizer import Recognizer


def load_recognizer(args: Namespace) -> "Recognizer":
    from gaitformer.console import console, printable
    from gaitformer.inference.recognizer import load

    model = load(
        args.run,
        args.fused,
        device=args.device,
        all_frames=args.all_frames,
        batch_size=args.batch_size,
        precision=args.precision,
    )
    model.warn = lambda text: print(printable(text), file=sys.stderr)
    console.print(f"{model.path}\nWeights: {model.weights}. Sampling: {model.sampling}.")
    return model


def name_people(people: list[str]) -> str:
    from gaitformer.console import printable

    names = ", ".join(people if len(people) < 5 else [*people[:3], "...", people[-1]])
    return f"{len(people):,} {'person' if len(people) == 1 else 'people'} ({printable(names)})"


def fail_if_skipped(skipped: list[str]) -> None:
    if skipped:
        raise SomeSkipped(f"skipped {len(skipped):,}, as named above; the results hold all the others")
