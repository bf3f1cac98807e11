"""fairseq 0.12, repaired as it loads. Its files are never edited."""

from xla_dash.frameworks.fairseq import adapter, bucketing, compatibility, flags, repairs

ADAPTERS = adapter.ADAPTERS
PATCHES = [*compatibility.PATCHES, *flags.PATCHES, *repairs.PATCHES, *bucketing.PATCHES]
