# Checks each pull request, and publishes to the Hugging Face Hub when a tag like v1.0.0 is pushed.
# The version published is `version` in build.toml, whatever the tag says.
#
# Set these under Settings > Secrets and variables > Actions:
#   KERNELGEN_GIT_URL  variable: the git URL to install kernelgen from, best with @<commit>
#   HF_TOKEN           secret: a Hugging Face token that can write to the kernel repo
#   KERNEL_REPO_ID     variable, optional: OWNER/REPO, when build.toml has no repo-id yet
#   KERNEL_RUNNER      variable, optional: the label of a runner with a GPU
name: kernel

on:
  pull_request:
  push:
    tags: ["v*"]

permissions:
  contents: read

# Tags publish one at a time, and a publish is never cut short.
concurrency:
  group: kernel-${{ github.event.pull_request.number || 'publish' }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  kernel:
    runs-on: ${{ vars.KERNEL_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"

      # The Hub asks for binaries that load on manylinux_2_28, and the runner's g++ is too new.
      - name: Install a toolchain for CUDA
        run: |
          grep -qiE '^\s*backend\s*=\s*\W*cuda' kernelgen.toml || exit 0
          "${CONDA:+$CONDA/bin/}conda" create --yes --prefix "$RUNNER_TEMP/toolchain" \
            --override-channels --channel conda-forge gxx_linux-64=13 sysroot_linux-64=2.28
          echo "CXX=$RUNNER_TEMP/toolchain/bin/x86_64-conda-linux-gnu-g++" >> "$GITHUB_ENV"
          echo "KERNELGEN_EXTRA=[cuda]" >> "$GITHUB_ENV"

      - name: Install kernelgen
        env:
          KERNELGEN_GIT_URL: ${{ vars.KERNELGEN_GIT_URL }}
        run: |
          if [[ "$KERNELGEN_GIT_URL" != *://* ]]; then
            echo "::error::Set the repository variable KERNELGEN_GIT_URL to kernelgen's git URL."
            exit 1
          fi
          python -m pip install --no-cache-dir pytest "kernelgen$KERNELGEN_EXTRA @ git+${KERNELGEN_GIT_URL#git+}"

      - name: Test
        run: |
          kernelgen build
          python -m pytest

      - name: Check
        if: github.event_name == 'pull_request'
        run: kernelgen check

      - name: Check and publish
        if: github.event_name == 'push'
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          KERNEL_REPO_ID: ${{ vars.KERNEL_REPO_ID }}
        run: kernelgen push ${KERNEL_REPO_ID:+"$KERNEL_REPO_ID"}
