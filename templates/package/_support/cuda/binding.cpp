// The op namespace changes with every edit. Only this file uses it, so kernels needn't recompile.

#include "registration.h"  // written by the build; first, because it may include Python.h

#include "binding.h"

namespace {

struct Library {
  TorchLibraryHandle schemas = nullptr;
  TorchLibraryHandle kernels = nullptr;

  Library() {
    const char* name = STRINGIFY(TORCH_EXTENSION_NAME);
    aoti_torch_library_init_fragment(name, __FILE__, __LINE__, &schemas);
    aoti_torch_library_init_impl(name, "CUDA", __FILE__, __LINE__, &kernels);
    aoti_torch_library_def(schemas, "compiled() -> ()");  // backend.py looks for this
  }
};

}  // namespace

bool register_op(const char* name, const char* schema, BoxedFunction function) {
  static const Library library;
  return aoti_torch_library_def(library.schemas, schema) == AOTI_TORCH_SUCCESS &&
         torch_library_impl(library.kernels, name, function, TORCH_ABI_VERSION) ==
             AOTI_TORCH_SUCCESS;
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
