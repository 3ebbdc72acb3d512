// Stands in for kernel-builder's header of this name, so that one source tree serves both builds.
#pragma once

#define KERNELGEN_QUOTED(text) #text
#define STRINGIFY(name) KERNELGEN_QUOTED(name)

#define TORCH_LIBRARY_EXPAND(name, ops) TORCH_LIBRARY(name, ops)
#define TORCH_LIBRARY_IMPL_EXPAND(name, key, ops) TORCH_LIBRARY_IMPL(name, key, ops)
#define STABLE_TORCH_LIBRARY_EXPAND(name, ops) STABLE_TORCH_LIBRARY(name, ops)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, ops) STABLE_TORCH_LIBRARY_IMPL(name, key, ops)

// The binary is opened with `torch.ops.load_library`, so it needs nothing of Python's.
#define REGISTER_EXTENSION(name)
