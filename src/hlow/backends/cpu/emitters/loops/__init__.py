"""Loop emitters: elementwise work, transposes, reductions and updates in place, vectorised by hlow and not by LLVM."""
