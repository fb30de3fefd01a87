def fmmesolve():
    raise NotImplementedError
