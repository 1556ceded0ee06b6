"""None of these is a greta.Error, so that nothing in greta catches them."""


class Fault(Exception):
    pass


class UnknownInstruction(Fault):
    pass


class StrayAccess(Fault):
    pass
