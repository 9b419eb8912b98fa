"""Translation without parallel text; see docs/unsupervised.md. Needs the `unsupervised` extra."""

from knnmt.errors import ModelError

try:
    from knnmt.unsupervised.model import word_by_word
    from knnmt.unsupervised.settings import Settings, Shape
    from knnmt.unsupervised.student import distill
    from knnmt.unsupervised.training import train
except ModuleNotFoundError as error:
    raise ModelError(
        f"Unsupervised models need {error.name}. Run: pip install 'knnmt[unsupervised]'"
    ) from error

__all__ = ["Settings", "Shape", "distill", "train", "word_by_word"]
