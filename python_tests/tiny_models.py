"""Tiny checkpoints with random weights and real tokenizers. Making the T5 needs no torch."""

import io
import json
from pathlib import Path

import numpy as np

# Capital umlauts, braces and angle brackets are left out, as they are from T5's vocabulary.
SENTENCES = """\
translate English to German: translate English to French: Romanian Spanish
Save the document. Open the file, then close the window! Print all pages?
Choose a folder and click OK. The quick brown fox jumps over the lazy dog.
Select the text that you want to copy (or cut); paste it in a "new" table's cell.
Speichern Sie das Dokument. Die Datei öffnen, dann das Fenster schließen!
Wählen Sie einen Ordner und klicken Sie auf OK. Alle Seiten für später drucken?
Markieren Sie den Text, den Sie kopieren möchten, und fügen Sie ihn in die Tabelle ein.
Enregistrez le document, puis fermez la fenêtre à côté. Sélectionnez le fichier.
A B C D E F G H I J K L M N O P Q R S T U V W X Y Z 0 1 2 3 4 5 6 7 8 9
50% + $3 = x_y / z - [a] * b & c # d @ e
""".splitlines()


def train_sentencepiece(path, sentences=SENTENCES, **settings):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        vocab_size=200,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    Path(path).write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def make_t5(folder, seed=0, width=32):
    """A T5 for English to German and French that transformers loads too.

    Its output is nonsense that depends on the source, and it seldom ends before the length cap.
    """
    from safetensors.numpy import save_file

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pieces = train_sentencepiece(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    heads, head_width, inner, depth = 4, 8, 2 * width, 2
    rng = np.random.default_rng(seed)
    tensors = {}

    def add(name, *shape, scale=None, mean=0.0):
        deviation = shape[-1] ** -0.5 if scale is None else scale
        tensors[f"{name}.weight"] = rng.normal(mean, deviation, shape).astype(np.float32)

    add("shared", len(pieces), width, scale=1.0)
    for side, kinds in [("encoder", ["Self"]), ("decoder", ["Self", "EncDec"])]:
        add(f"{side}.final_layer_norm", width, scale=0.1, mean=2.0)
        add(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias", 32, heads)
        for block in [f"{side}.block.{index}.layer" for index in range(depth)]:
            for position, kind in enumerate(kinds):
                attention = f"{block}.{position}.{kind}Attention"
                add(f"{attention}.q", heads * head_width, width, scale=0.5 * width**-0.5)
                add(f"{attention}.k", heads * head_width, width)
                add(f"{attention}.v", heads * head_width, width)
                add(f"{attention}.o", width, heads * head_width, scale=0.3)
            add(f"{block}.{len(kinds)}.DenseReluDense.wi", inner, width)
            # Large enough to drown the input's embedding, which a tied output would only repeat.
            add(f"{block}.{len(kinds)}.DenseReluDense.wo", width, inner, scale=0.7)
            for position in range(len(kinds) + 1):
                add(f"{block}.{position}.layer_norm", width, scale=0.1, mean=1.0)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    config = {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "vocab_size": len(pieces),
        "d_model": width,
        "d_kv": head_width,
        "d_ff": inner,
        "num_heads": heads,
        "num_layers": depth,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "task_specific_params": {
            "translation_en_to_de": {"prefix": "translate English to German: "},
            "translation_en_to_fr": {"prefix": "translate English to French: "},
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0}))
    return folder


def make_multilingual_t5(folder, seed=0):
    """The tiny T5, also from French to German and back."""
    path = make_t5(folder, seed) / "config.json"
    config = json.loads(path.read_text())
    config["task_specific_params"]["translation_fr_to_de"] = {"prefix": "French to German: "}
    config["task_specific_params"]["translation_de_to_fr"] = {"prefix": "German to French: "}
    path.write_text(json.dumps(config))
    return path.parent
