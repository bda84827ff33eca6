site_name: ccsgd_jax
site_description: Train on noisy inputs and get the model that clean inputs would have given.
theme:
  name: readthedocs
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_", "!^tree_", "!^(nodes|evaluations|components|observed)$"]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Getting started: index.md
  - Does it suit your problem?: suitability.md
  - Guide:
      - What can be corrected: losses.md
      - Passing your data: data.md
      - Noise laws: noise.md
      - Optimisers and devices: optimisers.md
      - Rules: rules.md
      - Networks: networks.md
      - How train chooses: selection.md
      - The law of the true inputs: deconvolution.md
      - Growth control: growth.md
      - Inference: inference.md
      - Averaging and streaming intervals: streaming.md
      - Moving from SIMEX and ODR: migrating.md
      - Theory: theory.md
  - Benchmarks:
      - Speed: benchmarks/speed.md
      - Drawing V: benchmarks/draws.md
      - The paper's experiments: benchmarks/paper.md
      - Networks on real data: benchmarks/networks.md
      - A grid of networks: benchmarks/grid.md
      - The bare chain: benchmarks/chain.md
      - Estimation: benchmarks/estimation.md
  - Architecture: architecture.md
  - API reference: api.md
