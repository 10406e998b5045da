# 1.1 MB of Jane Austen, which comes with the package.
_target_: ipu_core.data.text_mini
sequence_length: 64
tokenizer: auto # The pretrained model's, or else bpe. Or bpe, characters, a name on the Hugging Face Hub, or a folder.
vocabulary_size: null # For bpe. null is 2048.
packing: auto # Its rows are full, so there is nothing to pack.
val_share: null # null is 0.05.
test_share: null
split_seed: 0
