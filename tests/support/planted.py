"""Devices that go wrong on purpose. The canary takes any kind of device, so the product needs no switch for this."""

from functools import partial

from stoker.gpu.canary_runner import launch


def canary_on(kind):
    return partial(launch, kind=kind)


def with_wrong_byte(base, offset=12_345):
    class Planted(base):
        planted = False

        def launch(self, kernel, blocks, *arguments):
            if kernel == "verify" and not self.planted:
                self.planted, address = True, arguments[0] + offset
                self.write(address, bytes([self.read(address, 1)[0] ^ 0x10]))
            super().launch(kernel, blocks, *arguments)

    return Planted


def with_changed_code(base, old, new):
    class Planted(base):
        def load(self, code):
            assert code.count(old.encode()) == 1
            super().load(code.replace(old.encode(), new.encode()))

    return Planted
