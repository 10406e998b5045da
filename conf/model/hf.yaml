# Any model of Hugging Face's transformers, for text or images. The task decides its head.
_target_: ipu_core.models.hf.pretrained
pretrained: null # Its name on the Hugging Face Hub, or a folder.
layers: null # Keep only the first so many.
config: {} # Keys of its config.json, as in model.config.hidden_dropout_prob=0.
freeze: false # Train the head alone.
lora:
  rank: null # Train adapters of this rank and a classifier's head, and nothing else.
  alpha: null # They are scaled by alpha / rank. null is the rank.
  dropout: null
  targets: null # Names of dense layers, such as [query, value]. null is all that are in the stack of layers.
trust_remote_code: false # Run the code that the model brings.
normalization: auto # For images: its mean and std, unless you set data.mean or data.std. data always keeps those.
