"""A tiny checkpoint of each transformers family, with random weights and a real tokenizer.

Each maker writes the files as the family's hub repositories have them, and returns transformers'
own tokenizer for English to German with any arguments that its `generate` needs.
"""

import json

import torch
import transformers as tf
from tiny_models import SENTENCES, train_sentencepiece
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

PAIRS = [
    ("Save the document.", "Speichern Sie das Dokument."),
    ("Open", "öffnen"),
    (
        'Print "all" pages, then a well-known table\'s cell (50%)?',
        "Die Datei (für später) drucken!",
    ),
    (" ".join(SENTENCES[1:4]), " ".join(SENTENCES[4:7])),  # past the reach of T5's buckets
]
SIZES = {
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 56,
    "max_position_embeddings": 256,
    "forced_eos_token_id": None,
}
T5_SIZES = {"d_model": 24, "d_kv": 10, "d_ff": 40, "num_heads": 3, "num_layers": 3}
FAIRSEQ_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def save_network(folder, config):
    """Freshly made biases are zero and gains are one, which would hide a dropped one."""
    torch.manual_seed(0)
    network = tf.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
            if "embed_positions" in name and not tensor.requires_grad:
                continue
            if name.endswith("embed_positions.weight") and config.model_type == "fsmt":
                continue
            if tensor.ndim == 1 or "logits_bias" in name:
                tensor.normal_(1.0 if name.endswith("weight") else 0.0, 0.1)
            else:
                # Strong layers drown the input's embedding, which a tied output would only repeat.
                gain = 3 if any(part in name for part in ("fc2", ".wo")) else 1
                tensor.normal_(0.0, gain * tensor.shape[-1] ** -0.5)
    network.save_pretrained(folder)
    return network


def write_json(path, value):
    path.write_text(json.dumps(value))
    return str(path)


def numbered(pieces):
    return {piece: token for token, piece in enumerate(dict.fromkeys(pieces))}


def ordinary_pieces(path, sentences=SENTENCES, **settings):
    model = train_sentencepiece(path, sentences, **settings)
    return model.id_to_piece(list(range(3, len(model))))


def t5_tokenizer(folder):
    train_sentencepiece(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    return tf.T5Tokenizer.from_pretrained(folder, extra_ids=4)


def t5(folder, **settings):
    tokenizer = t5_tokenizer(folder)
    tokenizer.save_pretrained(folder)
    config = tf.T5Config(
        vocab_size=len(tokenizer) + 3, decoder_start_token_id=0, **T5_SIZES, **settings
    )
    save_network(folder, config)
    return tokenizer, {}


def flan_t5(folder):
    return t5(
        folder,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        num_decoder_layers=2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=12,
    )


def mt5(folder):
    tokenizer = t5_tokenizer(folder)
    config = tf.MT5Config(vocab_size=len(tokenizer), num_decoder_layers=2, **T5_SIZES)
    save_network(folder, config)
    return tokenizer, {}


def marian(folder, codes=(), separate=False):
    source = ordinary_pieces(folder / "source.spm")
    target = ordinary_pieces(folder / "target.spm", SENTENCES[2:])
    source_ids = numbered(["</s>", "<unk>", *codes, *source, *target, "<pad>"])
    target_ids = source_ids
    if separate:
        source_ids = numbered(["</s>", "<unk>", "<pad>", *source])
        target_ids = numbered(["</s>", "<unk>", "<pad>", *target])
    tokenizer = tf.MarianTokenizer(
        str(folder / "source.spm"),
        str(folder / "target.spm"),
        write_json(folder / "vocab.json", source_ids),
        write_json(folder / "target_vocab.json", target_ids),
        source_lang="en",
        target_lang="gmw" if codes else "de",
        separate_vocabs=separate,
    )
    tokenizer.save_pretrained(folder)
    config = tf.MarianConfig(
        vocab_size=len(source_ids),
        decoder_vocab_size=len(target_ids),
        share_encoder_decoder_embeddings=not separate,
        pad_token_id=target_ids["<pad>"],
        decoder_start_token_id=target_ids["<pad>"],
        activation_function="swish",
        scale_embedding=True,
        **SIZES,
    )
    save_network(folder, config)
    return tokenizer, {}


def marian_group(folder):
    return marian(folder, codes=[">>nld<<", ">>deu<<"])


def marian_separate(folder):
    return marian(folder, separate=True)


def fsmt(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    learner = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    learner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(vocab_size=260, end_of_word_suffix="</w>", show_progress=False)
    learner.train_from_iterator(SENTENCES, trainer)
    merges = json.loads(learner.to_str())["model"]["merges"]
    (folder / "merges.txt").write_text("".join(f"{left} {right} 1\n" for left, right in merges))
    letters = sorted(set("".join(SENTENCES)) - {" "})
    ends = [f"{piece}</w>" for piece in [*letters, "&quot;", "&apos;s", "@-@"]]
    pieces = sorted([*learner.get_vocab(), *ends])
    source_ids = numbered([*FAIRSEQ_SPECIAL, *pieces, "extra</w>"])
    target_ids = numbered([*FAIRSEQ_SPECIAL, *reversed(pieces)])
    tokenizer = tf.FSMTTokenizer(
        ["en", "de"],
        write_json(folder / "vocab-src.json", source_ids),
        write_json(folder / "vocab-tgt.json", target_ids),
        str(folder / "merges.txt"),
    )
    config = tf.FSMTConfig(src_vocab_size=len(source_ids), tgt_vocab_size=len(target_ids), **SIZES)
    save_network(folder, config)
    return tokenizer, {}


def bart(folder):
    from tokenizers import ByteLevelBPETokenizer

    learner = ByteLevelBPETokenizer()
    special = [*FAIRSEQ_SPECIAL, "<mask>"]
    learner.train_from_iterator(SENTENCES, 330, special_tokens=special, show_progress=False)
    learner.save_model(str(folder))
    tokenizer = tf.BartTokenizer.from_pretrained(folder)
    network = save_network(folder, tf.BartConfig(vocab_size=len(tokenizer), **SIZES))
    network.generation_config.forced_bos_token_id = 0
    network.generation_config.save_pretrained(folder)
    return tokenizer, {}


def mbart_of(folder, kind):
    train_sentencepiece(folder / "sentencepiece.bpe.model")
    tokenizer = kind.from_pretrained(folder, src_lang="en_XX", tgt_lang="de_DE")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind.__name__})
    save_network(folder, tf.MBartConfig(vocab_size=len(tokenizer), scale_embedding=True, **SIZES))
    return tokenizer, tokenizer.convert_tokens_to_ids("de_DE")


def mbart(folder):
    tokenizer, german = mbart_of(folder, tf.MBartTokenizer)
    tokenizer.save_pretrained(folder)
    return tokenizer, {"decoder_start_token_id": german}


def mbart_50(folder):
    tokenizer, german = mbart_of(folder, tf.MBart50Tokenizer)
    return tokenizer, {"decoder_start_token_id": 2, "forced_bos_token_id": german}


def m2m_100(folder):
    pieces = ordinary_pieces(folder / "sentencepiece.bpe.model", model_type="bpe")
    ids = numbered([*FAIRSEQ_SPECIAL, *sorted(pieces)])
    tokenizer = tf.M2M100Tokenizer(
        write_json(folder / "vocab.json", ids),
        str(folder / "sentencepiece.bpe.model"),
        src_lang="en",
        tgt_lang="de",
    )
    save_network(folder, tf.M2M100Config(vocab_size=len(ids) + 108, **SIZES))
    return tokenizer, {"forced_bos_token_id": tokenizer.get_lang_id("de")}


def nllb(folder):
    train_sentencepiece(folder / "sentencepiece.bpe.model", model_type="bpe")
    tokenizer = tf.NllbTokenizer.from_pretrained(
        folder, src_lang="eng_Latn", tgt_lang="deu_Latn", extra_special_tokens=NLLB_CODES
    )
    tokenizer.save_pretrained(folder)
    save_network(folder, tf.M2M100Config(vocab_size=len(tokenizer), **SIZES))
    return tokenizer, {"forced_bos_token_id": tokenizer.convert_tokens_to_ids("deu_Latn")}


MAKERS = {
    maker.__name__: maker
    for maker in [
        *(t5, flan_t5, mt5, marian, marian_group, marian_separate),
        *(fsmt, bart, mbart, mbart_50, m2m_100, nllb),
    ]
}
