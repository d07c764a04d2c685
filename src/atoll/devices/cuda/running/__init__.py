"""Loading PTX and launching it. Nothing here needs LLVM."""
