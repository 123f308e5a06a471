# A GitHub Actions workflow that calibrates a GPU runner each night and fails if it has become slower.
# Copy it to .github/workflows/, set the runner's labels and ROOFCAL_SOURCE, and run it once: that run's
# `records` artifact is the first baseline. Unpack it into baseline/ and commit it. See docs/ci.md.
name: GPU calibration

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two jobs on one GPU would measure each other.
concurrency: gpu-calibration

jobs:
  calibrate:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 45
    env:
      # A repository variable, such as git+https://example.com/roofcal.git@v0.1.0. Pin a tag or a commit.
      ROOFCAL_SOURCE: ${{ vars.ROOFCAL_SOURCE }}
    steps:
      - uses: actions/checkout@v4

      - name: Install roofcal beside the runner's own torch
        run: |
          python3 -m venv --system-site-packages "$RUNNER_TEMP/roofcal"
          "$RUNNER_TEMP/roofcal/bin/pip" install "$ROOFCAL_SOURCE"
          echo "$RUNNER_TEMP/roofcal/bin" >> "$GITHUB_PATH"

      # Three repeats of each let the comparison measure this runner's noise rather than assume it.
      - name: Calibrate
        run: |
          for _ in 1 2 3; do
            roofcal calibrate --device cuda --model llama-3.1-8b --dtype bf16 --archive records
          done

      # Exit status 3: slower, or a run was invalid. 2: the baseline is of other work, and needs renewing.
      - name: Compare with the baseline
        if: hashFiles('baseline/*/record.json') != ''
        run: |
          roofcal results verify --archive baseline
          roofcal results compare baseline records --strict --out comparison.html

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: records
          path: records

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: comparison
          path: comparison.html
          if-no-files-found: ignore
