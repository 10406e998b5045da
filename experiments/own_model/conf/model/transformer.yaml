_target_: text.Transformer
layers: 2
width: 32
heads: 2
