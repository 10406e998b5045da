# `make docs` builds the site. docs/tools/hooks.py lays it out as the repository is, so paths here start at the root.
site_name: ipu-core
site_description: Train on Graphcore IPUs, or emulate them on a CPU or GPU
strict: true
use_directory_urls: false # The site then also works from a folder, with no server.
hooks: [docs/tools/hooks.py]
watch: [README.md, conf, experiments]
exclude_docs: tools/
not_in_nav: /experiments/

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from elsewhere.
extra_css: [docs/site.css]
markdown_extensions:
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Tutorial:
      - docs/tutorial.md
  - How-to:
      - docs/from-poptorch.md
      - docs/from-optimum-graphcore.md
      - docs/from-lightning-hydra-template.md
      # Setting up
      - docs/projects.md
      - docs/terminal.md
      # Data and models
      - docs/data.md
      - docs/tables.md
      - docs/text.md
      - docs/hugging-face.md
      - docs/vit.md
      # Your code
      - docs/own-code.md
      - docs/own-data.md
      - docs/lightning.md
      - docs/callbacks.md
      - docs/custom-ops.md
      - docs/existing-programs.md
      # Running
      - docs/planner.md
      - docs/controls.md
      - docs/checkpoints.md
      - docs/sweeps.md
      - docs/processes.md
      - docs/pipelines.md
      - docs/ipus.md
      - docs/wandb.md
      - docs/trackers.md
      # After a run
      - docs/using-a-model.md
      - docs/diagnose.md
      - docs/reports.md
  - Reference:
      - docs/configuration.md
      - docs/keys.md
      - docs/tasks.md
      - docs/runs.md
      - docs/python-api.md
      - docs/number-formats.md
      - docs/tensorflow-trainer.md
      - docs/poptorch.md
      - docs/compatibility.md
      - docs/tensorflow.md
  - Explanation:
      - docs/precision.md
      - docs/results.md
      - docs/speed.md
      - docs/architecture.md
