_target_: bert.Bert
layers: 24
width: 1024
head: pretraining # Or squad.
