# Runs a repository's tests in a sandbox. Copy it to .github/workflows, and set the variable
# SPACEBOX_SOURCE to what pip should install, such as git+https://example.com/spacebox.git@COMMIT.
name: Tests in a sandbox

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      SOURCE: ${{ vars.SPACEBOX_SOURCE }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install spacebox
        run: |
          python3 -m venv "$RUNNER_TEMP/spacebox"
          "$RUNNER_TEMP/spacebox/bin/pip" install --quiet "${SOURCE:?set the variable SPACEBOX_SOURCE}"
          sudo ln -s "$RUNNER_TEMP/spacebox/bin/spacebox" /usr/local/bin/

      - name: Prepare the runner
        run: sudo spacebox setup --user "$USER" --yes

      # A cache is never updated, so its key changes each week to bring in Debian's fixes.
      - name: Name the cache
        id: cache
        run: echo "key=spacebox-$RUNNER_ARCH-$(date +%G-%V)-$(echo "$SOURCE" | sha256sum | cut -c -16)" >> "$GITHUB_OUTPUT"

      - uses: actions/cache@v4
        with:
          path: ~/.cache/spacebox/images
          key: ${{ steps.cache.outputs.key }}

      # Through sudo, since the runner's own process is older than its place in the group kvm.
      - name: Start the server
        run: |
          sudo --set-home --user "$USER" spacebox setup
          sudo --set-home --user "$USER" spacebox serve --detach --listen 127.0.0.1:0

      # The guest reaches nothing unless you add --allow HOST.
      - name: Test
        run: git archive HEAD | spacebox run --require-kvm --memory 2G -- sh -c 'tar -x && python3 -m unittest'

      - name: Show the server's log
        if: failure()
        run: cat ~/.local/state/spacebox/server.log || true
