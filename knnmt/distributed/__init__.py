"""Building, translating and searching on a Ray cluster. docs/scale.md is the manual.

`Datastore` takes the cluster's address as `ray`; `ClusterTranslator` spreads lines over it.
"""

from knnmt.distributed.translating import ClusterTranslator

__all__ = ["ClusterTranslator"]
