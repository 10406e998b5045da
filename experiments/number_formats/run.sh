#!/bin/sh
# The four sweeps of the study, into the folder $1. Run it from the repository's root.
set -e
out=${1:?Name a folder for the sweeps.}
vit="model=vit model.layers=2 ipu.micro_batch=64 epochs=2"
gpt="model=gpt2 model.layers=2 data=text_mini data.tokenizer=characters data.val_share=0.02 task=language_model
    ipu.micro_batch=8 schedule.total_steps=150"
weights="precision.weights=float32,bfloat16 optimizer.lr=1e-4"

sweep() {
    name=$1
    shift
    # Float32 has nothing to round stochastically, so those jobs are skipped.
    python train.py -m "$@" precision.stochastic_rounding=false,true seed=0,1,2 sweep.skip_impossible=true \
        hydra.sweep.dir="$out/$name"
}

sweep vit_operands $vit precision=fp32,bf16,fp8,mxfp8,mxfp4,nvfp4
sweep gpt_operands $gpt precision=fp32,fp8,mxfp4 optimizer.lr=1e-3 schedule.warmup_steps=15
sweep vit_weights $vit $weights
sweep gpt_weights $gpt $weights
