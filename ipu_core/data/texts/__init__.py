"""Text: plain files, tables and Hugging Face datasets, tokenised once into the cache."""
