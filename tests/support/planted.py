"""Devices that go wrong on purpose. The canary takes any kind of device, so the product needs no switch for this."""

from functools import partial

from stoker.gpu.health.canary_runner import run_on_gpu


def canary_on(kind):
    """Return a canary that runs on this device class."""
    return partial(run_on_gpu, kind=kind)


def with_wrong_byte(base, offset=12_345):
    """Return a device class that flips one bit of memory before it is verified."""

    class Planted(base):
        planted = False

        def launch(self, kernel, blocks, *arguments):
            if kernel == "verify" and not self.planted:
                self.planted, address = True, arguments[0] + offset
                self.write(address, bytes([self.read(address, 1)[0] ^ 0x10]))
            super().launch(kernel, blocks, *arguments)

    return Planted


def with_changed_code(base, old, new):
    """Return a device class that replaces `old` with `new` in the kernels' code."""

    class Planted(base):
        def load(self, code):
            assert code.count(old.encode()) == 1
            super().load(code.replace(old.encode(), new.encode()))

    return Planted
