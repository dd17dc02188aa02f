site_name: jaxfeed
site_description: The input pipeline for JAX
use_directory_urls: false  # so that the site can be opened straight from its folder
theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [assets/site.css]
extra:
  polyfills: [assets/iframe-worker.js]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: true
            show_signature_annotations: true
            show_source: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - Start:
      - index.md
      - tour.md
      - migration.md
  - Read data:
      - files.md
      - corpora.md
      - tfds.md
      - arrays.md
      - other-formats.md
      - own-source.md
      - saving.md
  - Make batches:
      - datasets.md
      - streams.md
      - lengths.md
      - language.md
      - media.md
  - Train:
      - infeed.md
      - hosts.md
      - iterators.md
      - workers.md
      - training.md
  - Keep a run going:
      - checkpoints.md
      - recipes.md
      - long-runs.md
      - profiling.md
  - About:
      - performance.md
      - reliability.md
      - architecture.md
  - Reference:
      - reference/sources.md
      - reference/readers.md
      - reference/datasets.md
      - reference/batches.md
      - reference/saving.md
      - reference/joins.md
      - reference/iterators.md
      - reference/infeed.md
      - reference/queues.md
      - reference/workers.md
      - reference/text.md
      - reference/tfds.md
      - reference/image.md
      - reference/media.md
      - reference/testing.md
      - reference/types.md
      - reference/errors.md
      - reference/formats.md
      - reference/state.md
      - reference/commands.md
      - reference/extras.md
      - reference/glossary.md
