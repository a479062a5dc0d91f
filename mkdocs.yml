site_name: cwtorch
site_description: Audits of image edits, and bounds on counterfactual features, in PyTorch
use_directory_urls: false # so that the built site can be read straight from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, cwtorch]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code, so nothing is loaded from another host
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            allow_inspection: false # read the source, and import no torch
            extensions: [docs/hooks.py]
            docstring_section_style: list
            # One entry of a docstring may describe several arguments, and the types are in the signature.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_toc_entry: false
            show_source: false
            filters: ["!^_"]

nav:
  - Start: index.md
  - Concepts: concepts.md
  - Recipes:
      - A latent editor: recipes/latent-editor.md
      - An inpainter: recipes/inpainter.md
      - A comparison of editors: recipes/comparison.md
      - A training run: recipes/training.md
      - A trial: recipes/trial.md
  - Audits:
      - Auditing: auditing.md
      - Real editors: editors.md
      - Explanations: explanations.md
      - Other witnesses and losses: witnesses.md
      - Your own loss or atlas: extending.md
      - Training: training.md
  - Images on disk:
      - Scoring: scoring.md
      - Reading pairs: reading.md
      - Metrics: metrics.md
      - Comparing editors: comparing.md
  - Counterfactual features:
      - Bounds: bounds.md
      - Confidence intervals and trials: intervals.md
      - Covariates: covariates.md
      - Causal models: counterfactuals.md
  - Reference:
      - API:
          - Audits: api/audit.md
          - Atlases: api/atlas.md
          - Training: api/training.md
          - Scoring: api/scoring.md
          - Bounds: api/bounds.md
          - Causal models: api/scm.md
          - Errors and the demo: api/other.md
      - Formats and limits: formats.md
      - Changelog: changelog.md
  - Results:
      - Audits: results/audit.md
      - Real editors: results/editors.md
      - Witnesses: results/witnesses.md
      - Training and scoring: results/workflows.md
      - On a GPU: results/gpu.md
      - CUDA launches: results/launches.md
      - CUDA instructions: results/kernels.md
      - Bounds: results/bounds.md
      - Confidence intervals: results/intervals.md
      - Covariates: results/covariates.md
      - Causal models: results/counterfactuals.md
  - Inside cwtorch:
      - Architecture: architecture.md
      - CUDA kernels: cuda.md
      - Why "auto" covers: interval-proofs.md
      - Why "dual" covers: dual.md
      - Development: development.md
      - Contributing: contributing.md
