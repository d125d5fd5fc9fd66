# Turn these on with `pre-commit install`. They call scripts/lint, so the tools and their versions are
# those of CI. clang-tidy and mypy need a build, and are left to a full scripts/lint.
repos:
  - repo: local
    hooks:
      - id: format
        name: format (clang-format, ruff)
        entry: scripts/lint --fix
        language: script
        pass_filenames: false
        types_or: [c++, c, cuda, python, pyi]
      - id: lint
        name: lint (ruff, shellcheck, the layers)
        entry: scripts/lint --quick
        language: script
        pass_filenames: false
      - id: workflows
        name: workflows (actionlint)
        entry: scripts/lint --workflows
        language: script
        pass_filenames: false
        files: ^\.github/
