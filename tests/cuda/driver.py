"""The stand-in driver's counters and switches, which driver.cpp explains."""

import ctypes


class Driver:
    def __getattr__(self, name):
        return _variable(name).value

    def __setattr__(self, name, value):
        _variable(name).value = value


def _variable(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_{name}")


def is_loaded():
    return hasattr(ctypes.CDLL(None), "null_launches")


driver = Driver()
