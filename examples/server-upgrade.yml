# A GitHub Actions workflow that fails a pull request if the upgraded server misses its SLO or has a worse tail.
# Copy it to .github/workflows/ and chat.toml to bench/, and set the three repository variables. The two servers
# should be idle and on the same kind of GPU. See docs/ci.md.
name: Server upgrade

on:
  pull_request:
    paths: ["deploy/**", "bench/**"]

permissions:
  contents: read

# Two jobs on one server would measure each other.
concurrency: server-upgrade

jobs:
  gate:
    # A fork's code must not run beside your servers.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted]
    timeout-minutes: 30
    env:
      ROOFCAL_SOURCE: ${{ vars.ROOFCAL_SOURCE }} # such as git+https://example.com/roofcal.git@v0.1.0
      CURRENT_URL: ${{ vars.CURRENT_URL }} # a server on today's release
      UPGRADED_URL: ${{ vars.UPGRADED_URL }} # one deployed from this pull request
      ROOFCAL_API_KEY: ${{ secrets.ROOFCAL_API_KEY }}
    steps:
      - uses: actions/checkout@v4

      - name: Install roofcal
        run: |
          python3 -m venv --system-site-packages "$RUNNER_TEMP/roofcal"
          "$RUNNER_TEMP/roofcal/bin/pip" install "$ROOFCAL_SOURCE"
          echo "$RUNNER_TEMP/roofcal/bin" >> "$GITHUB_PATH"

      - name: Measure the current server
        run: roofcal load --config bench/chat.toml --url "$CURRENT_URL" --label current --no-gate

      # Exit status 3: it missed the SLO, or the run was invalid.
      - name: Measure the upgraded server
        run: roofcal load --config bench/chat.toml --url "$UPGRADED_URL" --label upgraded

      # Exit status 3: a figure is worse than its limit. 2: the runs cannot be compared.
      - name: Compare
        if: ${{ !cancelled() }}
        run: |
          roofcal results report current upgraded --out comparison.html
          roofcal results compare current upgraded --gate ttft.p99=10%,itl.p99=10%,tpot.mean=5% \
            --format markdown >> "$GITHUB_STEP_SUMMARY"

      # `roofcal results import records.zip` adds this artifact to your own archive, for `roofcal results trend`.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: records
          path: |
            records
            comparison.html
