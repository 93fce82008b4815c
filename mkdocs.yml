site_name: hf_rlhf_trainers
site_dir: build/site
use_directory_urls: false # So that the pages also open from disk.
exclude_docs: /scripts/
not_in_nav: /source/
hooks: [docs/scripts/repository.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Fonts would be fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # The same anchors as on GitHub.

nav:
  - Home: index.md
  - Guides:
      - guides/reward-model.md
      - guides/fine-tune.md
      - guides/preferences.md
      - guides/rl.md
      - guides/own-method.md
      - guides/cluster.md
      - guides/troubleshooting.md
  - Getting started: [moving.md, command.md, recipes.md]
  - Trainers: [sft.md, reward.md, dpo.md, kto.md, grpo.md, ppo.md, ilql.md, distillation.md, custom-methods.md]
  - Online training: [rewards.md, sampling.md, tools.md]
  - Using reward models: [evaluating.md, best-of-n.md]
  - Data: [data.md, formats.md, chat-templates.md]
  - Models: [models.md, multimodal.md, supported-models.md, checkpoints.md]
  - Speed: [fast-path.md, gpu.md, distributed.md, benchmarks.md]
  - The code: [options.md, api.md, architecture.md]
