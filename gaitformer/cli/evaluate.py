"""Score a run on a dataset's test subjects, by that dataset's protocol.

example:
  gaitformer eval runs/small --data data/casia-b --fused --json results.json
  torchrun --nproc-per-node 4 -m gaitformer eval runs/grew --data data/grew --submission grew.zip
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gaitformer.cli import results
from gaitformer.cli.options import add_data_and_path, add_dataset, add_embedding, add_run
from gaitformer.console import console
from gaitformer.run_folder import check_run

if TYPE_CHECKING:
    import torch


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    add_data_and_path(parser)
    add_dataset(parser)
    results.add_arguments(parser)
    parser.add_argument(
        "--embeddings", type=Path, metavar="FILE.npz", help="also write the embeddings, for `score`"
    )
    add_embedding(parser)
    parser.add_argument("--no-distractors", action="store_true", help="GREW: leave out its distractors")


def run(args: Namespace) -> None:
    check_run(args.run)
    results.check_paths(args, args.data, args.embeddings)

    from gaitformer import distributed

    with distributed.join(args.device) as device:
        _evaluate(args, device, is_first=distributed.rank() == 0)


def _evaluate(args: Namespace, device: "torch.device", is_first: bool) -> None:
    from gaitformer.data.description import DISTRACTOR, PROBE
    from gaitformer.data.partitions import select
    from gaitformer.data.sampling import Sampling
    from gaitformer.data.source import load_sequences, open_dataset
    from gaitformer.devices import describe_path
    from gaitformer.evaluation.embeddings_file import Embeddings, write_embeddings
    from gaitformer.evaluation.subjects import Choice, for_dataset
    from gaitformer.inference.embedding import embed_sequences
    from gaitformer.runs import load_run, weights_digest

    saved = load_run(args.run, args.fused)
    with open_dataset(
        args.data, args.dataset, args.subject_level, prefer=saved.config.split.dataset
    ) as dataset:
        partition = for_dataset(dataset, saved, Choice(args.partition, args.subjects, args.other_people))
        chosen = select(dataset.labels, partition, "test", args.data, unlabelled=dataset.name == "grew")
        if dataset.name == "grew":
            unused = {PROBE: not (args.submission or args.embeddings), DISTRACTOR: args.no_distractors}
            chosen = [index for index in chosen if not unused.get(dataset.labels[index].subject)]
        results.check_scorable(args, dataset.name, [dataset.labels[index] for index in chosen], partition)
        sequences = load_sequences(dataset, chosen, partition.test, "test")

    sampling = Sampling(0 if args.all_frames else saved.config.test_frames, saved.config.model.period)
    path = describe_path(args.fused, device, args.precision, saved.config.model)
    best = "" if saved.validation is None else ", the best in validation"
    console.print(f"{path}\nWeights of step {saved.step:,} of {saved.config.steps:,}{best}.")
    model = saved.model.to(device)
    values = embed_sequences(model, sequences, sampling.frames, args.batch_size, args.precision)
    if not is_first:
        return
    labels, lengths = [x.label for x in sequences], [len(x.frames) for x in sequences]
    embeddings = Embeddings(
        values, labels, str(sampling), weights_digest(saved.model), lengths, trained_on=[]
    )
    if args.embeddings:
        write_embeddings(args.embeddings, embeddings)
    results.publish(args, dataset.name, embeddings, partition, device, {"step": saved.step, "path": path})
