"""A checkpoint's configuration as one flat dict, under the names of fairseq's flags."""

import re
from collections.abc import Mapping
from typing import Any

from knnmt.errors import ModelError

Settings = dict[str, Any]

PATHS = frozenset(
    {"data", "bpe_codes", "sentencepiece_model"}
    | {"fixed_dictionary", "source_dict", "target_dict", "lang_dict"}
)
_PER_SIDE = ("attention_heads", "normalize_before", "layers_to_keep")
# Every setting that loading reads. Sizes are not among them: the weights' shapes give those.
READ = PATHS | {
    *(f"{side}_{name}" for side in ("encoder", "decoder") for name in _PER_SIDE),
    *("arch", "activation_fn", "no_scale_embedding", "no_token_positional_embeddings"),
    *("no_decoder_final_norm", "max_source_positions", "max_target_positions"),
    *("task", "source_lang", "target_lang", "langs", "lang_pairs", "lang_tok_style"),
    *("encoder_langtok", "decoder_langtok", "lang_tok_replacing_bos_eos", "langtoks"),
    *("langtoks_specs", "prepend_bos", "tokenizer", "moses_no_dash_splits", "moses_no_escape"),
    *("bpe", "bpe_separator"),
}
_UNSUPPORTED = (
    "adaptive_softmax_cutoff",
    "adaptive_input",
    "cross_self_attention",
    "no_cross_attention",
    "base_layers",
    "merge_src_tgt_embed",
    "scale_attn",
    "scale_fc",
    "scale_resids",
    "encoder_xformers_att_config",
    "decoder_xformers_att_config",
    "sentencepiece_enable_sampling",
)
# fairseq's own names, and those that kNN-MT toolkits register for the same network, such as
# vanilla_knn_mt@transformer_wmt19_de_en.
_ARCHITECTURES = re.compile(
    r"(\w+@)?(multilingual_)?transformer"
    r"(_(tiny|iwslt|wmt|vaswani|align|from_pretrained_xlm|\d+_\d+)\w*)?|m?bart_\w+"
)
# What an architecture's name implies where the checkpoint does not say. Later rows win.
_IMPLIED: dict[str, Settings] = {
    "": {"attention_heads": 8, "activation_fn": "relu"},
    "tiny": {"attention_heads": 2},
    "iwslt": {"attention_heads": 4},
    "_big|wmt19|bart_large": {"attention_heads": 16},
    "bart_base": {"attention_heads": 12},
    "t2t": {"normalize_before": True},
    "bart": {"activation_fn": "gelu"},
    "^bart": {"no_scale_embedding": True},
}


def saved_settings(checkpoint: Mapping[str, Any]) -> Settings:
    """The older `args` wins over `cfg`, as in fairseq."""
    args = checkpoint.get("args")
    return args if isinstance(args, dict) else _flatten_groups(checkpoint.get("cfg"))


def complete(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    """Applies overrides and defaults, leaves out what is None, and refuses what cannot run."""
    settings = flatten(saved)
    if isinstance(limit := settings.get("max_positions"), int):
        settings = {"max_source_positions": limit, "max_target_positions": limit} | settings
    settings |= overrides
    settings = {name: value for name, value in settings.items() if value is not None}

    arch = str(settings.get("arch", "transformer"))
    if not _ARCHITECTURES.fullmatch(arch):
        raise ModelError(
            f"it has the architecture {arch!r}, and only fairseq's Transformer is supported. "
            "If it is that network under another name, set arch=transformer."
        )
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise ModelError(f"it uses {name}, which is not supported.")
    implied: Settings = {"max_source_positions": 1024, "max_target_positions": 1024}
    for pattern, values in _IMPLIED.items():
        if re.search(pattern, arch):
            for name, value in values.items():
                names = [f"encoder_{name}", f"decoder_{name}"] if name in _PER_SIDE else [name]
                implied |= dict.fromkeys(names, value)
    return implied | settings


def flatten(group: Mapping[str, Any]) -> Settings:
    """Turns {"encoder": {"layers": 6}} into {"encoder_layers": 6}, and drops what is unset."""
    flat: Settings = {}
    for name, value in group.items():
        if name in ("encoder", "decoder") and isinstance(value, Mapping):
            flat |= {f"{name}_{inner}": each for inner, each in flatten(value).items()}
        elif value is not None and not (isinstance(value, str) and value.startswith(("${", "???"))):
            flat[name] = value
    return flat


def as_list(value: Any) -> list[str]:
    """fairseq saves a list either as one or as text with commas."""
    return [str(item).strip() for item in (value.split(",") if isinstance(value, str) else value)]


def _flatten_groups(cfg: Any) -> Settings:
    if not isinstance(cfg, dict) or not isinstance(cfg.get("model"), dict):
        raise ModelError("it holds neither args nor cfg, so fairseq did not save it.")
    flat: Settings = {}
    for name in ("dataset", "generation", "tokenizer", "bpe", "task", "model"):
        group = cfg.get(name)
        if isinstance(group, dict):
            flat |= flatten(group)
            if name not in ("dataset", "generation") and group.get("_name"):
                flat["arch" if name == "model" else name] = group["_name"]
        elif isinstance(group, str):
            flat[name] = group
    if isinstance(cfg.get("task"), dict):  # the task knows the languages that it inferred
        sides = ("source_lang", "target_lang")
        flat |= {side: cfg["task"][side] for side in sides if cfg["task"].get(side)}
    return flat
