#!/usr/bin/env bash
# Trains two small German-English models with real fairseq, in about three minutes on one core.
# Usage: train.sh FAIRSEQ_PYTHON MULTI30K_FOLDER OUTPUT_FOLDER
set -euo pipefail
export PATH="$(dirname "$1"):$PATH" OMP_NUM_THREADS=1 TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1
mkdir -p "$3"
cd "$3"

parts=({train,dev,test}.{de,en})
for part in "${parts[@]}"; do
  xz -dc "$2/$part.xz" | sed -n 1,16000p >"${part/./.raw.}"
  sacremoses -q -l "${part#*.}" -j 1 tokenize -a <"${part/./.raw.}" >"${part/./.tok.}"
done
cat train.tok.de train.tok.en | subword-nmt learn-bpe -s 2000 >code
for part in "${parts[@]}"; do
  subword-nmt apply-bpe -c code <"${part/./.tok.}" >"$part"
done
fairseq-preprocess -s de -t en --trainpref train --validpref dev --testpref test --destdir bin \
  --thresholdsrc 3 --thresholdtgt 3

train() {
  fairseq-train bin --cpu --num-workers 0 --arch transformer --dropout 0 \
    --{en,de}coder-embed-dim=64 --{en,de}coder-ffn-embed-dim=128 \
    --{en,de}coder-attention-heads=4 --{en,de}coder-layers=2 \
    --optimizer adam --adam-betas '(0.9,0.98)' --lr 0.005 --lr-scheduler inverse_sqrt \
    --warmup-updates 150 --max-tokens 1000 --max-update 1500 \
    --no-epoch-checkpoints --disable-validation "$@"
}
train --seed 1 --save-dir a --share-decoder-input-output-embed
train --seed 2 --save-dir b --{en,de}coder-normalize-before --{en,de}coder-learned-pos \
  --activation-fn gelu
