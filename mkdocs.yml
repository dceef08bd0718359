site_name: shiftguard
site_description: Out-of-distribution detection and test-time adaptation for a trained PyTorch model.

theme:
  name: material
  font: false # the theme would fetch them from a third party
  features: [content.code.copy, navigation.indexes, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Manual:
      - Images: images.md
      - Zero-shot classifiers: zero-shot.md
      - Visual inspection: inspection.md
      - Text: text.md
      - Chat and pairs: chat.md
      - Models: models.md
      - Data: data.md
      - The guarantee: guarantee.md
      - Review and update: review.md
      - Saving: saving.md
      - Detectors: detectors.md
      - Drift and safe adaptation: adaptation.md
      - Adapters: adapters.md
      - Stress: stress.md
      - Reports: reports.md
      - Speed and precision: speed.md
      - Deployment: deployment.md
      - Extending: extending.md
  - API reference:
      - Guard: api/guard.md
      - Detectors: api/detectors.md
      - Adapters: api/adapters.md
      - Evaluation: api/evaluation.md
      - Reports and server: api/deployment.md
      - Building blocks: api/parts.md
  - Benchmarks:
      - benchmarks/index.md
      - Detection: benchmarks/detection.md
      - Zero-shot: benchmarks/zero-shot.md
      - Text: benchmarks/text.md
      - Chat and pairs: benchmarks/chat.md
      - Adapters: benchmarks/adaptation.md
      - Safety and drift: benchmarks/safety.md
      - Visual inspection: benchmarks/inspection.md
      - Review and update: benchmarks/loop.md
      - The papers: benchmarks/papers.md
      - Speed: benchmarks/speed.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            # A part becomes a dataclass when it is subclassed, which static analysis cannot see.
            # tests/test_reference.py checks the methods' options against their docstrings instead.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

watch: [src]
