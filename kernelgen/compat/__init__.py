"""Every private name of another library that kernelgen uses. A test fails when one moves."""
