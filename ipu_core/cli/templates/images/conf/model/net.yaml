_target_: model.Net
width: 16
