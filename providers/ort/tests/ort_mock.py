"""The real onnxruntime, pretending to be a vendor's build with more providers.

Everything is computed on the CPU. The mock records what each session was opened with, and says
that each pretended provider took the operators that it was told to.
"""

from types import SimpleNamespace

CPU = "CPUExecutionProvider"


class VendorBuild:
    """`takes` has the operators of each provider. Those in `broken` are dropped without an error,
    as onnxruntime drops a provider whose own libraries are missing.
    """

    def __init__(self, real, takes):
        self.real, self.takes = real, takes
        self.broken = set()
        self.opened = []
        self.failure = None

    def __getattr__(self, name):
        return getattr(self.real, name)

    def get_available_providers(self):
        return [*self.takes, CPU]

    def get_ep_devices(self):
        return []

    @property
    def InferenceSession(self):
        return type("Session", (_Session,), {"build": self})


class _Session:
    def __init__(self, options, model, *flags):
        self.real = self.build.real.InferenceSession(options, model, *flags)
        self.options, self.model = options, model

    def __getattr__(self, name):
        return getattr(self.real, name)

    def initialize_session(self, names, options, disabled):
        self.passed = dict(zip(names, options, strict=True)) | {CPU: {}}
        if len(self.passed) > 1:
            self.build.opened.append(self)
        self.real.initialize_session([CPU], [{}], disabled)

    def get_providers(self):
        return [name for name in self.passed if name not in self.build.broken]

    def get_provider_graph_assignment_info(self):
        return [
            SimpleNamespace(ep_name=self._taker(group), get_nodes=group.get_nodes)
            for group in self.real.get_provider_graph_assignment_info()
        ]

    def run(self, *arguments):
        if self.build.failure is not None:
            raise self.build.failure
        return self.real.run(*arguments)

    def _taker(self, group):
        (node,) = group.get_nodes()
        return next(n for n in self.passed if n == CPU or node.op_type in self.build.takes[n])
