decay: constant
warmup_steps: 0 # The rate climbs from 0 over these.
total_steps: null # The schedule's length, at which the run ends. null takes it from epochs.
