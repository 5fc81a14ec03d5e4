name: memories
on: [push, pull_request]

permissions:
  contents: read

env:
  AGENTMEM_CACHE: ${{ github.workspace }}/.cache/agentmem

jobs:
  build:
    runs-on: ubuntu-latest # a model of billions of parameters needs a runner with a GPU
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # Set the repository variable AGENTMEM_PACKAGE to what pip should install, such as git+URL@COMMIT.
      - run: pip install "${PACKAGE:?set the repository variable AGENTMEM_PACKAGE}"
        env:
          PACKAGE: ${{ vars.AGENTMEM_PACKAGE }}

      - name: Cache the models
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('agentmem.yaml') }}

      # A checkout renews every file's time, so Make runs each build. Those whose content is unchanged load no model.
      - name: Cache the artifacts
        uses: actions/cache@v5
        with:
          path: |
            build
            .cache/agentmem
          key: memories-${{ hashFiles('agentmem.yaml') }}-${{ github.sha }}
          restore-keys: memories-${{ hashFiles('agentmem.yaml') }}-

      - run: make -j2
      - run: make --keep-going test

      - name: Show the scores
        if: ${{ !cancelled() }}
        run: cat build/reports/*.md >> "$GITHUB_STEP_SUMMARY" || true

      - uses: actions/upload-artifact@v6
        with:
          name: memories
          path: build
