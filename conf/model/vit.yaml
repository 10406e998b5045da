_target_: ipu_core.models.ViT
layers: 4 # Encoder layers.
width: 64
heads: 4
mlp_width: 128
patch_size: null # In pixels. null cuts the image into 4 x 4 patches.
dropout: 0.0
attention_dropout: 0.0
norm_eps: null # Layer norm's. null is the pretrained checkpoint's, or else 1e-6.
head: linear # tanh puts a hidden layer before the classifier.
init: torch # Or pretraining, which is the ViT recipe's.
freeze: false # Train the head alone.
pretrained: null # A ViT on the Hugging Face Hub, a folder with one, or a run's folder.
normalization: auto # With pretrained: its mean and std, unless you set data.mean or data.std. data always keeps those.
