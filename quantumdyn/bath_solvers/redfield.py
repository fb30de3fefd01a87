def brmesolve():
    raise NotImplementedError
