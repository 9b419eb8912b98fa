"""What fairseq's translation tasks settle: the dictionaries and where language tokens go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from knnmt.errors import ModelError
from knnmt.models.fairseq.settings import Settings, as_list
from knnmt.models.model import SpecialTokens
from knnmt.text.bpe import read_model_lines
from knnmt.text.dictionary import BOS, EOS, PAD, UNK, Dictionary

BILINGUAL = ("translation", "translation_knn")
PER_PAIR = "multilingual_translation"  # its checkpoints hold a network for each language pair
SHARED = "translation_multi_simple_epoch"  # M2M-100, mBART-50
MBART = "translation_from_pretrained_bart"
MULTILINGUAL = (PER_PAIR, SHARED, MBART)
_PLAIN_TOKENS = SpecialTokens(start=EOS, eos=EOS, pad=PAD, unk=UNK)


@dataclass(frozen=True)
class Frame:
    """The tokens around a sentence."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = (EOS,)

    def around(self, ids: Sequence[int]) -> list[int]:
        """`ids` ends in eos, as in binarised data. Pads are dropped: fairseq masks them."""
        body = ids[:-1] if ids and ids[-1] == EOS else ids
        return [*self.before, *(token for token in body if token != PAD), *self.after]


@dataclass(frozen=True)
class Task:
    source: str  # as in file names and language tokens
    target: str
    source_dictionary: Dictionary
    target_dictionary: Dictionary
    source_frame: Frame = Frame()
    target_frame: Frame = Frame()
    tokens: SpecialTokens = _PLAIN_TOKENS

    @property
    def hidden(self) -> set[int]:
        """The language tokens that output text leaves out."""
        return {self.tokens.eos, *self.tokens.forced}


def find_file(named: str, folder: Path) -> Path:
    """A file that a setting names. A saved path is often another machine's: try `folder` too."""
    path = Path(named).expanduser()
    return path if path.is_file() or not (folder / path.name).is_file() else folder / path.name


def read_task(settings: Settings, data: Path, source: str, target: str) -> Task:
    def dictionary(side: str, language: str) -> Dictionary:
        named = settings.get("fixed_dictionary") or settings.get(f"{side}_dict")
        own = data / f"dict.{language}.txt"
        candidates = [find_file(named, data), own] if named else [own, data / "dict.txt"]
        path = next((path for path in candidates if path.is_file()), None)
        if path is None:
            raise ModelError(
                f"{candidates[0]} is missing. Put the dictionaries beside the checkpoint, "
                "or name their folder as data."
            )
        return Dictionary.load(path)

    task = Task(source, target, dictionary("source", source), dictionary("target", target))
    return with_language_tokens(task, settings, data)


def with_language_tokens(task: Task, settings: Settings, data: Path) -> Task:
    """Adds the language tokens to the task's dictionaries, as fairseq does when it loads them."""
    name = settings.get("task", "translation")
    if name in BILINGUAL:
        return task
    if name not in MULTILINGUAL:
        raise ModelError(
            f"it was trained with the task {name!r}; knnmt runs "
            f"{', '.join([BILINGUAL[0], *MULTILINGUAL])}. Set task to one of these if it fits."
        )
    sides = settings.get("encoder_langtok"), settings.get("decoder_langtok")
    sides = (settings.get("langtoks") or {}).get("main", sides)
    bracketed = name == MBART or settings.get("lang_tok_style") == "mbart"
    style = "[{}]" if bracketed else "__{}__"

    added = [
        style.format(language + next((f"_{s}" for s in ("dae", "mined") if use.endswith(s)), ""))
        for use in as_list(settings.get("langtoks_specs", "main"))
        for language in languages(settings, data)
    ]
    if bracketed or "mono_dae" in (settings.get("extra_data") or ()):
        added.append("<mask>")
    if name != PER_PAIR or any(sides):
        for symbol in added:
            task.source_dictionary.add_symbol(symbol)
            task.target_dictionary.add_symbol(symbol)

    def token(dictionary: Dictionary, language: str) -> int:
        if style.format(language) not in dictionary:
            raise ModelError(
                f"it has no token {style.format(language)}. Choose another language, or set "
                "langs or lang_dict as in training."
            )
        return dictionary.index(style.format(language))

    if name == MBART:
        before = (BOS,) if settings.get("prepend_bos") else ()
        end = token(task.target_dictionary, task.target)
        return replace(
            task,
            source_frame=Frame(before, (EOS, token(task.source_dictionary, task.source))),
            target_frame=Frame(before, (EOS, end)),
            tokens=replace(task.tokens, start=end, eos=end),
        )
    replaces_eos = name == PER_PAIR or settings.get("lang_tok_replacing_bos_eos")
    if sides[0]:
        language = task.source if str(sides[0]).startswith("src") else task.target
        mark = (token(task.source_dictionary, language),)
        task = replace(task, source_frame=Frame(after=mark) if replaces_eos else Frame(mark))
    if not sides[1]:
        return task
    mark = (token(task.target_dictionary, task.target),)
    if replaces_eos:
        return replace(task, tokens=replace(task.tokens, start=mark[0]))
    return replace(task, target_frame=Frame(mark), tokens=replace(task.tokens, forced=mark))


def languages(settings: Settings, data: Path) -> list[str]:
    """The model's languages, in the order of their tokens; none if their file is lost."""
    if settings.get("lang_dict"):
        path = find_file(settings["lang_dict"], data)
        if path.is_file():
            return [line.strip() for _, line in read_model_lines(path)]
        if not settings.get("langs"):
            return []
    if settings.get("langs"):
        return as_list(settings["langs"])
    return sorted({language for pair in language_pairs(settings) for language in pair})


def language_pairs(settings: Settings) -> list[tuple[str, str]]:
    return [pair.partition("-")[::2] for pair in as_list(settings.get("lang_pairs") or ())]
