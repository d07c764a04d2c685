"""The half of the cpu device that runs generated code. Nothing here needs LLVM."""
