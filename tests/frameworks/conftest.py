from tests.lab.conftest import borrow_lab, lab, needs  # noqa: F401
