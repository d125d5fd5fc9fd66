# The manual as a site. scripts/docs builds it.
site_name: Stayline
site_description: Fault-tolerant distributed training for PyTorch and C++
site_dir: build/site
use_directory_urls: false # So that it also opens from a folder.
exclude_docs: |
  /site/*
  !/site/extra.css

nav:
  - Home: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - How it works: how-it-works.md
  - Troubleshooting: troubleshooting.md
  - Guides:
      - Port a script: guides/port-a-script.md
      - Use a trainer: guides/trainers.md
      - Log metrics: guides/logging.md
      - Save the best model: guides/best-model.md
      - Checkpoints: guides/checkpoints.md
      - Export the weights: guides/export-weights.md
      - Debug a job: guides/debugging.md
      - See what faults cost: guides/report.md
      - Large models: guides/shards.md
      - Slow links: guides/local-sgd.md
      - GPUs: guides/gpu.md
      - Coming from torchft: guides/torchft.md
      - Train in C++: guides/cpp.md
  - Clusters:
      - Several hosts: guides/several-hosts.md
      - Slurm: guides/slurm.md
      - Kubernetes: guides/kubernetes.md
      - Spot machines: guides/spot-machines.md
      - Deployment files: guides/deploying.md
      - Monitoring: guides/monitoring.md
      - Security: guides/security.md
      - Operations: guides/operations.md
  - Concepts:
      - concepts/endings.md
      - concepts/keeping-steps.md
      - concepts/late-and-slow.md
      - concepts/damage.md
      - concepts/bad-samples.md
      - concepts/pytorch-state.md
      - concepts/protocol.md
      - concepts/performance.md
      - concepts/scale.md
  - Reference:
      - reference/running.md
      - reference/doctor.md
      - reference/warm-restarts.md
      - reference/lighthouse.md
      - reference/environment.md
      - reference/event-log.md
      - reference/pytorch.md
      - reference/collectives.md
      - reference/checkpoint-format.md
      - reference/python-api.md
      - reference/cpp-api.md
  - Internals:
      - internals/architecture.md
      - internals/testing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
extra:
  generator: false
extra_css: [site/extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

hooks: [docs/site/api_reference.py, docs/site/repository_links.py]
watch: [python/stayline, src/include]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
