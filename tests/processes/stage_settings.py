"""What the tests of `ipu.stage_processes` share."""

import importlib.util

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT

NEEDS_PIPELINING = [pytest.mark.lax, pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a newer torch")]
HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None

STEPS = ["ipu=pipeline4", "ipu.micro_batch=2", "ipu.gradient_accumulation=9", "optimizer=sgd", "max_steps=4"]
VIT = [*TINY_DATA, *TINY_VIT, "model.layers=4", *STEPS]
GPT2 = ["data=text_mini", "data.tokenizer=characters", "data.sequence_length=16", "data.val_share=0.001", "device=cpu"]
GPT2 += ["task=language_model", "model=gpt2", "model.config.n_embd=16", *STEPS]
DROPOUT = {"vit": ["model.dropout=0.2"], "gpt2": ["model.config.attn_pdrop=0.2", "model.config.resid_pdrop=0.2"]}
HALF = ["precision=fp16_sr", "precision.loss_scale=auto"]
