# Predict each next token. The loss is the mean over tokens.
_target_: ipu_core.tasks.LanguageModel
