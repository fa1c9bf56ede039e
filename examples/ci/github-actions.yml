# Copy this to .github/workflows/, and smoke.sh to ci/, in the repository that holds your model.
name: Kernel speed

on:
  pull_request:
  push:
    branches: [main]

jobs:
  tune:
    # Times compare only on one kind of machine, and hosted runners vary from job to job.
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Your requirements pin tunecli, by its git URL or as a wheel.
      - run: pip install -r requirements.txt
      - id: machine
        run: >
          tunecli describe --json
          | python -c "import json, sys; print('target=' + json.load(sys.stdin)['target'])"
          | tr ' ,' '__' >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: .tunecli-cache
          # A cache is never overwritten, so each job saves its own and restores the newest.
          key: tunecli-${{ steps.machine.outputs.target }}-${{ github.run_id }}
          restore-keys: tunecli-${{ steps.machine.outputs.target }}-
      - run: ci/smoke.sh model.onnx --time-budget 2m
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: tuning-results
          path: tuning-results
