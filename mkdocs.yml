site_name: translution
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.superfences]
nav:
  - index.md
  - tutorial.md
  - install.md
  - Use a layer: [choosing.md, depthwise.md, layers.md, pytorch.md, pretrained.md, lengths.md, gpu.md]
  - Train on your files: [data.md, training.md, time.md, speed.md, compare.md, images.md, translation.md, points.md, encoder.md, huggingface.md, distributed.md, pictures.md]
  - Evidence: [results.md, benchmarks.md]
  - Reference: [api.md, models.md, mixers.md, commands.md, flags.md, formats.md, architecture.md]
