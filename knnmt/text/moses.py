"""The Moses tokeniser, set up as fairseq sets it up."""

from functools import cached_property
from types import ModuleType
from typing import Any

from knnmt.errors import ModelError


class Moses:
    """Splits and joins the text of one language. Neither punctuation nor case is normalised."""

    def __init__(self, language: str, dash_splits: bool = True, escape: bool = True) -> None:
        self._language = language
        self._dash_splits, self._escape = dash_splits, escape

    def encode(self, text: str) -> str:
        return self._tokenizer.tokenize(
            text, aggressive_dash_splits=self._dash_splits, escape=self._escape, return_str=True
        )

    def decode(self, text: str) -> str:
        return self._detokenizer.detokenize(text.split())

    @cached_property
    def _tokenizer(self) -> Any:
        return _sacremoses().MosesTokenizer(self._language)

    @cached_property
    def _detokenizer(self) -> Any:
        return _sacremoses().MosesDetokenizer(self._language)


def _sacremoses() -> ModuleType:
    try:
        import sacremoses
    except ImportError:
        raise ModelError(
            "This model's text needs the Moses tokeniser. Run: pip install sacremoses"
        ) from None
    return sacremoses
