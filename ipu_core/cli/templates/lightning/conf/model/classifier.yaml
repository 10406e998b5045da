_target_: model.Classifier
width: 64
lr: 0.01
