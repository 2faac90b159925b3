# Install with `pipx install pre-commit && pre-commit install`.
# The hooks use the .venv that either README command makes, so that they, the bundler and CI share one ruff.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: bundle
        name: submission.py is current
        entry: .venv/bin/python tools/bundle.py --check
        language: system
        files: ^(src/trimul/|tools/bundle\.py$|submission\.py$|pyproject\.toml$)
        pass_filenames: false
