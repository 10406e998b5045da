_target_: spirals.Spirals
file: data/spirals.csv
