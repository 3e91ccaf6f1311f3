from .diff import Difference as Difference
