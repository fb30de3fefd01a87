def heomsolve():
    raise NotImplementedError
