{
  description = "The {{ cookiecutter.name }} kernel, for kernel-builder";

  inputs.builder.url = "github:huggingface/kernels";

  outputs =
    { self, builder }:
    builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
    };
}
