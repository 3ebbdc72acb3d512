// Adding an op to this build's namespace, where Python finds it as `ops.<name>`.
#pragma once

#include <torch/csrc/stable/c/shim.h>

using BoxedFunction = void (*)(StableIValue*, uint64_t, uint64_t);

// False if Torch refused the schema, which it reports on stderr.
bool register_op(const char* name, const char* schema, BoxedFunction function);

// The op takes the function's name. The macro needs <torch/csrc/stable/library.h>.
#define REGISTER_OP(function, signature)                     \
  [[maybe_unused]] static const bool function##_registered = \
      register_op(#function, #function signature, TORCH_BOX(&function))
