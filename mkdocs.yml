site_name: jaxgauss
theme: readthedocs
strict: true
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn}
nav:
  - index.md
  - Concepts: [beliefs.md, algebra.md]
  - Tasks: [calibration.md, learning.md, training.md, laplace.md, chains.md, graphs.md, ecosystem.md, devices.md]
  - Look up: [refusals.md, performance.md, architecture.md, reference.md]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence.py]
            filters: ["!^_", "^__(mul|truediv|pow|getitem)__$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
