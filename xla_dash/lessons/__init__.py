"""Built-in workloads that need no download."""

LESSONS = {
    "quickstart": "batches that change length, and a compile for each",
    "recompiles": "a compile at every step, though no shape changes",
    "host_reads": "a hidden read of a tensor, and an operator that leaves the device",
    "host_ram": "data that fits a small host once, but not four times",
    "bf16": "updates that bf16 weights round away",
    "translation": "fairseq, on a made-up language",
    "slowdown": "two versions of a layer, one of them slower",
}
