#!/bin/sh
# Packs the planner and the templates of kernelgen 0.1.0, which `update` needs for format 1.
set -eu
cd "$(dirname "$0")/.."
git archive --format=tar.gz -9 --output=kernelgen/updating/kernelgen-0.1.0.tar.gz d6c7cbf \
    kernelgen/card.py kernelgen/errors.py kernelgen/internals.py kernelgen/paths.py \
    kernelgen/project.py kernelgen/model kernelgen/plan kernelgen/recipes kernelgen/render templates
