name: train
on: [push, pull_request]
jobs:
  train:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: pip install -r requirements.txt
      # A run that misses the bound exits 3, which fails the job.
      - name: The model still learns
        run: ipu-core train require.min_val_accuracy=$least_accuracy
