"""What a run's preprocessing makes of unlabelled inputs."""

from translution.data.options import DataOptions
from translution.data.pipeline import read_inputs


def batch_of(given, kind):
    found = [*read_inputs(kind, [given], DataOptions(), [])]
    for error in (item for item in found if isinstance(item, Exception)):
        raise error
    return kind.collate([example for _, example in found])
