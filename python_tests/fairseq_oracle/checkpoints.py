"""Writes a random-weight fairseq model for each architecture option, with numpy and torch alone."""

import struct
from argparse import Namespace
from collections import OrderedDict
from zlib import crc32

import numpy as np
import torch

MERGES = ["h a", "ha t</w>", "a n</w>", "t e", "n a", "e n</w>", "& a", "&a p", "&ap o", "&apo s"]
MERGES += ["&apos ;", "&apos; s</w>", "@ -", "@- @</w>"]
SHARED = [",", ".", "@-@", "&apos;s", "hat", "an", "en", "ha@@", "te@@", "na@@"]
SHARED += [letter + mark for letter in "aehnt" for mark in ("", "@@")]
SYMBOLS = {"de": [*SHARED, "ü@@", "ü"], "en": [*reversed(SHARED), "w@@", "w", "madeupword0000"]}
TEXT = ["Hut-hat, an.", "anna's hüte hatten tee", "", "ten", "na, hat  hanna nette enten an?"]
# Sharp attention, weak enough that the last token still matters and hypotheses vary.
GAINS = {"q": 1.5, "k": 1.5, "v": 1.0, "out": 0.5}

STANDARD = {
    "arch": "transformer",
    "task": "translation",
    "source_lang": "de",
    "target_lang": "en",
    "max_source_positions": 64,
    "max_target_positions": 64,
    **{
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {
            "embed_dim": 16,
            "ffn_embed_dim": 24,
            "layers": 2,
            "attention_heads": 2,
        }.items()
    },
}
PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
LEARNED = {"encoder_learned_pos": True, "decoder_learned_pos": True}
MULTILINGUAL = {"source_lang": None, "target_lang": None, "lang_pairs": "de-en,fr-en,de-fr"}
LANGUAGE_TOKENS = {**MULTILINGUAL, "encoder_langtok": "src", "decoder_langtok": True}
# Names that start with "_" say how the file is saved; the others are fairseq's settings.
VARIANTS = {
    "standard": {},
    "second": {**PRE_NORM, "decoder_layers": 1, "_style": "cfg"},
    "bart_like": {
        **LEARNED,
        "activation_fn": "gelu",
        "layernorm_embedding": True,
        "no_scale_embedding": True,
        "max_target_positions": 9,
    },
    "tied_output": {"share_decoder_input_output_embed": True, "activation_fn": "gelu_accurate"},
    "tied_all_half": {"share_all_embeddings": True, "_joined": True, "_dtype": torch.float16},
    "unequal_widths": {
        **{"encoder_embed_dim": 24, "encoder_attention_heads": 4, "encoder_ffn_embed_dim": 70},
        **{"decoder_embed_dim": 15, "decoder_attention_heads": 3, "encoder_layers": 3},
    },
    "narrow_output": {"decoder_output_dim": 10, "encoder_normalize_before": True},
    "no_positions": {
        **PRE_NORM,
        "no_token_positional_embeddings": True,
        "no_decoder_final_norm": True,
    },
    "old_names": {**PRE_NORM, "_old": True},
    "implied_by_name": {
        "arch": "transformer_iwslt_de_en",
        "_unsaid": ["encoder_attention_heads", "decoder_attention_heads"],
    },
    "nested_cfg": {**PRE_NORM, "encoder_attention_heads": 4, "_style": "nested"},
    "quant_noise": {"quant_noise_pq": 0.1, "quant_noise_pq_block_size": 8},
    "scaled_heads": {"scale_heads": True},
    "language_prefix": {**LANGUAGE_TOKENS, "task": "translation_multi_simple_epoch"},
    "language_start": {
        **LANGUAGE_TOKENS,
        "task": "translation_multi_simple_epoch",
        "encoder_langtok": "tgt",
        "lang_tok_replacing_bos_eos": True,
        "lang_tok_style": "mbart",
        "langs": ["fr", "en", "de"],
    },
    "network_per_pair": {
        **LANGUAGE_TOKENS,
        "arch": "multilingual_transformer",
        "task": "multilingual_translation",
        "left_pad_source": True,
        "left_pad_target": False,
    },
    "mbart": {
        **PRE_NORM,
        **LEARNED,
        "arch": "mbart_large",
        "task": "translation_from_pretrained_bart",
        "langs": "de,en,fr",
        "layernorm_embedding": True,
        "share_all_embeddings": True,
        "_joined": True,
    },
}


def make_folder(folder, variant="standard", **changes):
    """model.pt, its dictionaries and codes, and binarised test (mmap) and valid (lazy) splits."""
    settings = STANDARD | VARIANTS[variant] | changes
    folder.mkdir(parents=True, exist_ok=True)
    symbols = {**SYMBOLS, "fr": SYMBOLS["de"]}
    if settings.get("_joined") or settings["task"] != "translation":
        symbols = dict.fromkeys(symbols, SYMBOLS["en"])
    for language, listed in symbols.items():
        text = "".join(f"{symbol} 1\n" for symbol in listed)
        (folder / f"dict.{language}.txt").write_text(text, encoding="utf-8")
    (folder / "code").write_text("\n".join(["#version: 0.2", *MERGES, ""]))
    (folder / "input.txt").write_text("\n".join([*TEXT, ""]), encoding="utf-8")
    write_split(folder, "test", 4)
    write_split(folder, "valid", 16, older=True)

    added = 0 if settings["task"] == "translation" else 3
    added += settings["arch"] == "mbart_large" or settings.get("lang_tok_style") == "mbart"
    sizes = [4 + len(symbols[language]) + added for language in ("de", "en")]
    if settings["arch"] == "multilingual_transformer":
        state = {
            f"models.{pair}.{name}": array
            for pair in settings["lang_pairs"].split(",")
            for name, array in weights(settings, *sizes, seed=variant + pair).items()
        }
    else:
        state = weights(settings, *sizes, seed=variant)
    save(folder / "model.pt", state, settings)
    return folder


def weights(settings, source_size, target_size, seed):
    rng = np.random.RandomState(crc32(seed.encode()))  # this generator's stream never changes
    state = {}

    def matrix(name, rows, columns, gain=1.0):
        state[name] = rng.standard_normal((rows, columns)) * gain / columns**0.5

    def linear(name, rows, columns, gain=1.0):
        matrix(f"{name}.weight", rows, columns, gain)
        state[f"{name}.bias"] = rng.standard_normal(rows) * 0.1

    def norm(name, width):
        state[f"{name}.weight"] = 1 + rng.standard_normal(width) * 0.2
        state[f"{name}.bias"] = rng.standard_normal(width) * 0.1

    for side, size in [("encoder", source_size), ("decoder", target_size)]:
        width, inner = settings[f"{side}_embed_dim"], settings[f"{side}_ffn_embed_dim"]
        state[f"{side}.version"] = np.array([3.0])
        matrix(f"{side}.embed_tokens.weight", size, width, 1.5)
        if settings.get(f"{side}_learned_pos"):
            limit = settings[f"max_{'source' if side == 'encoder' else 'target'}_positions"]
            matrix(f"{side}.embed_positions.weight", limit + 2, width, 3)
        if settings.get("layernorm_embedding"):
            norm(f"{side}.layernorm_embedding", width)
        if settings.get("quant_noise_pq"):
            matrix(f"{side}.quant_noise.weight", width, width)
        contexts = {"self_attn": width}
        if side == "decoder":
            contexts["encoder_attn"] = settings["encoder_embed_dim"]
        for layer in (f"{side}.layers.{n}" for n in range(settings[f"{side}_layers"])):
            for name, context in contexts.items():
                for part, columns in {"q": width, "k": context, "v": context, "out": width}.items():
                    linear(f"{layer}.{name}.{part}_proj", width, columns, GAINS[part])
                norm(f"{layer}.{name}_layer_norm", width)
            linear(f"{layer}.fc1", inner, width)
            linear(f"{layer}.fc2", width, inner)
            norm(f"{layer}.final_layer_norm", width)
            if settings.get("scale_heads") and side == "decoder":
                state[f"{layer}.c_attn"] = rng.uniform(0, 2, settings["decoder_attention_heads"])
        dropped = side == "decoder" and settings.get("no_decoder_final_norm")
        if settings.get(f"{side}_normalize_before") and not dropped:
            norm(f"{side}.layer_norm", width)

    output_width = settings.get("decoder_output_dim", width)
    if output_width != width:
        matrix("decoder.project_out_dim.weight", output_width, width)
    if settings.get("share_all_embeddings"):
        for name in ("decoder.embed_tokens.weight", "decoder.output_projection.weight"):
            state[name] = state["encoder.embed_tokens.weight"]
    elif not settings.get("share_decoder_input_output_embed"):
        matrix("decoder.output_projection.weight", target_size, output_width, 1.5)
        # Likelier eos and unk, so that hypotheses end at many lengths and unkpen matters.
        if "decoder.layer_norm.bias" in state or not settings.get("decoder_normalize_before"):
            last = f"decoder.layers.{settings['decoder_layers'] - 1}.final_layer_norm.bias"
            bias = state.get("decoder.layer_norm.bias", state[last])
            bias[0] += 3
            state["decoder.output_projection.weight"][:, 0] = 0
            state["decoder.output_projection.weight"][2:4, 0] = 0.7, 0.4
    return with_old_names(state) if settings.get("_old") else state


def with_old_names(state):
    old = {}
    for name, array in state.items():
        side = name.partition(".")[0]
        if ".q_proj." in name:
            parts = [state[name.replace(".q_proj.", f".{part}_proj.")] for part in "qkv"]
            old[name.replace("q_proj.", "in_proj_")] = np.concatenate(parts)
        elif ".k_proj." not in name and ".v_proj." not in name:
            norms = ["self_attn", *["encoder_attn"] * (side == "decoder"), "final"]
            for number, norm in enumerate(norms):
                name = name.replace(f"{norm}_layer_norm", f"layer_norms.{number}")
            old[name.replace("output_projection.weight", "embed_out")] = array
    old["encoder.version"] = old["decoder.version"] = np.array([2.0])
    old["encoder.embed_positions._float_tensor"] = np.zeros(1)
    return old


def save(path, state, settings):
    dtype, style = settings.get("_dtype", torch.float32), settings.get("_style", "args")
    said = {
        name: value
        for name, value in settings.items()
        if name[0] != "_" and name not in settings.get("_unsaid", ())
    }
    said["data"] = "/a/folder/of/another/machine"
    checkpoint = {
        "model": OrderedDict((name, torch.tensor(a).to(dtype)) for name, a in state.items()),
        "args": Namespace(**said) if style == "args" else None,
        "optimizer_history": [{"optimizer_name": "Adam", "lr_scheduler_state": {}}],
        "extra_state": {},
    }
    if style != "args":
        model = Namespace(**said, _name=said["arch"])
        if style == "nested":
            model = {"_name": "transformer", "encoder": {}, "decoder": {}}
            for name, value in said.items():
                side, _, inner = name.partition("_")
                if side in model:
                    model[side][inner] = value
                elif name.startswith("max_"):
                    model[name] = value
        task = {"_name": "translation", "source_lang": "de", "target_lang": "en"}
        checkpoint["cfg"] = {"model": model, "task": task, "bpe": None, "tokenizer": None}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=not settings.get("_old"))


def write_split(folder, split, count, older=False):
    """Returns the sentences of each language."""
    rng = np.random.RandomState(count)
    written = {}
    for language in ("de", "en"):
        rows = [[*rng.randint(3, 24, rng.randint(1, 9)).tolist(), 2] for _ in range(count)]
        write_side(folder / f"{split}.de-en.{language}", rows, older)
        written[language] = rows
    return written


def write_side(prefix, rows, older=False, dtype="<u2"):
    ids, lengths = np.concatenate(rows), np.array([len(row) for row in rows])
    ends = np.concatenate([[0], lengths.cumsum()]).astype("<i8")
    if older:
        index = b"TNTIDX\0\0" + struct.pack("<5Q", 1, 4, 4, len(rows), len(rows))
        index += np.concatenate([np.arange(len(rows) + 1), ends, lengths]).astype("<i8").tobytes()
        ids = (ids + 1).astype("<i4")
    else:
        ids = ids.astype(dtype)
        index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(rows))
        index += lengths.astype("<i4").tobytes() + (ends[:-1] * ids.itemsize).tobytes()
    prefix.with_name(f"{prefix.name}.idx").write_bytes(index)
    prefix.with_name(f"{prefix.name}.bin").write_bytes(ids.tobytes())
