site_name: heedful
strict: true
hooks: [docs/reference.py]
exclude_docs: |
  *.py
  *.json
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections]
markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - { name: mermaid, class: mermaid }
nav:
  - Start: [index.md, choosing.md]
  - Tasks: [models.md, generation.md, serving.md, quantizing.md, linearize.md, profile.md, migrating.md, jax.md, distributed.md]
  - Reference:
      [attention.md, functions.md, derivatives.md, linear.md, delta.md, neighborhood.md, api.md, runtime.md, gpu.md, model_types.md, benchmarks.md, changelog.md]
  - Internals: [contributing.md, architecture.md, kernels.md]
