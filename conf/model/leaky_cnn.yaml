_target_: ipu_core.models.LeakyCNN
