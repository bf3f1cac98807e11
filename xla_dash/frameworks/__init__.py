"""One adapter a framework: where its steps, losses and batches are, and the patches that it needs."""

from xla_dash.frameworks import fairseq, huggingface, plain
from xla_dash.worker import checkpoints, freeing, moving, precision, replicas
from xla_dash.worker.bucketing import adam, gradients, graphs

# Each adapter is attached once the module beside it has been imported.
ADAPTERS = [*plain.ADAPTERS, *moving.ADAPTERS, *huggingface.ADAPTERS, *fairseq.ADAPTERS]
PATCHES = [
    *plain.PATCHES,
    *precision.PATCHES,
    *replicas.PATCHES,
    *moving.PATCHES,
    *freeing.PATCHES,
    *checkpoints.PATCHES,
    *graphs.PATCHES,
    *adam.PATCHES,
    *gradients.PATCHES,
    *huggingface.PATCHES,
    *fairseq.PATCHES,
]
