"""LLVM text, machine code and linking, with no knowledge of HLO. llvmlite is imported on first use."""
