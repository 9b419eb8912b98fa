"""Text in a store's target language alone, with a segment on each line."""

from collections.abc import Iterator

from knnmt.corpus import is_pair_file, require_readable
from knnmt.corpus.aligned import name_ending
from knnmt.corpus.files import FilePath, display_name, read_lines
from knnmt.errors import InputError
from knnmt.languages import choose, language_tag


def read_text(path: FilePath, source: str, target: str) -> Iterator[str]:
    """The file's lines. What its name shows to be wrong is refused at once."""
    formats = "plain text, with a segment on each line"
    if is_pair_file(path):
        raise InputError(
            f"{display_name(path)} is named as a file of pairs. Give it without --monolingual, "
            f"or save its {target} text as {formats}."
        )
    require_readable(path, formats)
    tag = language_tag(name_ending(path))
    if tag and choose(source, target, (tag,))[0]:
        raise InputError(
            f"{display_name(path)} is named as {source}, and --monolingual takes text in the "
            f"target language, {target}. Give another file, or rename it."
        )
    return read_lines(path)
