decay: linear
warmup_steps: 0 # The rate climbs from 0 over these.
warmup_share: null # Or over this share of the schedule.
total_steps: null # The schedule's length, at which the run ends. null takes it from epochs.
