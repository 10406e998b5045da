# Hide some tokens, and predict those. The loss is the mean over them.
_target_: ipu_core.tasks.MaskedLanguageModel
mask_share: 0.15 # Of each text's tokens.
