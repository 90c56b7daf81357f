"""`hlow explain` and `hlow profile`: what the compiler did, and where a program's time goes."""
