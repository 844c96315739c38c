site_name: Mansard
site_description: From aerial imagery to maps and clean polygons
site_dir: build/site
strict: true
use_directory_urls: false # So that the site also opens from a folder.
hooks: [scripts/manual.py]
watch: [README.md]

theme:
  name: material
  font: false # The site asks nothing of any other host.
  features: [navigation.sections, navigation.footer, content.code.copy]

validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          options:
            allow_inspection: false # Read the source, and import nothing.
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_options: {warnings: false}

nav:
  - Mansard: README.md
  - Start:
      - Workflows: docs/workflows.md
      - Switching: docs/switching.md
      - Examples: examples/README.md
  - Training:
      - Configs: docs/configs.md
      - Data: docs/data.md
      - Imagery: docs/imagery.md
      - Preparing tiles: docs/preparing.md
      - PostGIS: docs/postgis.md
      - Augmentation: docs/augmentation.md
      - Models: docs/models.md
      - Losses: docs/losses.md
      - Objects: docs/objects.md
      - Handlers: docs/callbacks.md
      - MLflow: docs/mlflow.md
      - Reliability: docs/reliability.md
  - Mapping:
      - Prediction: docs/prediction.md
      - Predicting objects: docs/object-prediction.md
      - Polygons: docs/polygons.md
      - Polygon methods: docs/polygon-methods.md
      - Evaluation: docs/evaluation.md
  - Extending:
      - Events: docs/handlers.md
      - Architecture: docs/architecture.md
      - API reference: docs/api.md
  - Project:
      - Performance: docs/performance.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
