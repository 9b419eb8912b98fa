"""A store: past translations, and one entry for each of their target tokens.

docs/store-format.md describes the files and why they survive a crash.
"""

from knnmt.store.datastore import Datastore

__all__ = ["Datastore"]
