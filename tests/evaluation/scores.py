from gaitformer.data.description import dataset_named
from gaitformer.evaluation.protocols import protocol_of
from gaitformer.evaluation.scoring import apply_protocol


def score(dataset, embeddings, labels, partition=None):
    return apply_protocol(protocol_of(dataset_named(dataset)), embeddings, labels, partition)
