#!/bin/sh
# Writes the projects in examples/ again, after a change to the templates.
set -eu
cd "$(dirname "$0")/../examples"
rm -rf rmsnorm rmsnorm-mlp
kernelgen new rmsnorm
kernelgen fuse 'RMSNorm:*.post_attention_layernorm' 'MLP:*.mlp'
