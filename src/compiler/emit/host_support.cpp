#include "compiler/emit/host_support.h"

#include <array>
#include <string_view>

#include "compiler/emit/host.h"

namespace kw {

namespace {

constexpr std::string_view kChecked = R"(

def checked(name, tensor, shape, dtype):
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(
            f"these kernels were built for {name} of shape {shape} and {dtype}, "
            f"not {tuple(tensor.shape)} and {tensor.dtype}: compile them again"
        )
    return tensor
)";

constexpr std::string_view kSizeOf = R"(

def size_of(name, tensor, axis):
    if tensor.dim() <= axis or tensor.shape[axis] == 0:
        raise ValueError(f"these kernels need an axis {axis} of {name} that is not empty: got {tuple(tensor.shape)}")
    return tensor.shape[axis]
)";

constexpr std::string_view kRequire = R"(

def require(holds, condition):
    if not holds:
        raise ValueError(f"these kernels were built for sizes with {condition}: compile them again")
)";

constexpr std::string_view kTrainingModes = R"(

def training_modes(module):
    """Several times faster than going through module.modules()."""
    parts = [module]
    for part in parts:
        if part is not None and part._modules:
            parts += part._modules.values()
    return {part.training for part in parts if part is not None}
)";

constexpr std::string_view kCopyAll = R"(

def copy_all(*pairs):
    torch._foreach_copy_([target for target, _ in pairs], [value for _, value in pairs])
)";

constexpr std::string_view kPrepared = R"(

PREPARED = weakref.WeakKeyDictionary()


def prepared(module, device):
    """What prepare_weights gave, until the device changes or a weight is changed in place."""
    weights, stamp, results = PREPARED.get(module, ((), None, None))
    if stamp != (device, [weight._version for weight in weights]):
        weights, results = prepare_weights(module, device)
        weights = [weight for weight in weights if not weight.is_inference()]
        PREPARED[module] = weights, (device, [weight._version for weight in weights]), results
    return results
)";

constexpr std::string_view kReplayed = R"(

class Replay:
    """One module's CUDA graph. It is recorded again whenever a weight moves in memory."""

    of_module = weakref.WeakKeyDictionary()

    def __init__(self):
        self.lock, self.slots, self.stamp, self.graph = threading.Lock(), None, None, None

    def weights(self):
        return [table[name].data_ptr() for table, name in self.slots]

    def __call__(self, module, arguments, kept):
        stream = torch.cuda.current_stream(arguments[0].device)
        if self.slots is None or self.stamp != self.weights() or self.kept is not kept:
            results = launch_all(module, *arguments)  # also compiles the kernels, which a recording cannot
            tables = [table for part in module.modules() for table in (part._parameters, part._buffers)]
            self.slots = [(table, name) for table in tables for name in table if table[name] is not None]
            self.stamp, self.kept, self.graph = self.weights(), kept, None
            return results
        if self.graph is None:
            with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(stream.device):
                self.arguments = [torch.empty_like(it, memory_format=torch.contiguous_format) for it in arguments]
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    self.results = launch_all(module, *self.arguments)
            self.graph, self.stream = graph, stream
        if stream != self.stream:
            stream.wait_stream(self.stream)
            self.stream = stream
        for own, given in zip(self.arguments, arguments):
            own.copy_(given)
        self.graph.replay()
        if isinstance(self.results, torch.Tensor):
            return self.results.clone()
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, self.results)


def replayed(module, arguments, kept=None):
    """Does launch_all with one launch, from the second call on. The results are copies, and the caller's own."""
    if arguments[0].get_device() < 0 or torch.cuda.is_current_stream_capturing():
        return launch_all(module, *arguments)
    replay = Replay.of_module.get(module) or Replay.of_module.setdefault(module, Replay())
    with replay.lock:
        return replay(module, arguments, kept)
)";

constexpr std::string_view kInferenceOnly = R"(

class NoGradients(torch.autograd.Function):
    """Ties a result to its sources, so that a backward pass fails here instead of leaving them out."""

    @staticmethod
    def forward(context, result, *sources):
        return result.detach()

    @staticmethod
    def backward(context, gradient):
        raise RuntimeError("these kernels are for inference and compute no gradients")


def inference_only(forward):
    def call(self, *args, **kwargs):
        if not torch.is_grad_enabled():
            return forward(self, *args, **kwargs)
        with torch.no_grad():
            results = forward(self, *args, **kwargs)
        tree = torch.utils._pytree
        sources = tree.tree_leaves([args, kwargs, *self.parameters()])
        return tree.tree_map_only(torch.Tensor, lambda result: NoGradients.apply(result, *sources), results)

    return call
)";

struct Support {
  std::string_view use;
  std::string_view text;
};

template <size_t count>
std::string needed_by(const std::string& code, const std::array<Support, count>& table) {
  std::string text;
  for (const auto& [use, definition] : table) text += code.find(use) == std::string::npos ? "" : definition;
  return text;
}

}  // namespace

std::string host_imports(const std::string& code) {
  const std::array<Support, 3> table{
      {{"math.", "import math\n"}, {"threading.", "import threading\n"}, {"weakref.", "import weakref\n"}}};
  return needed_by(code, table);
}

std::string host_functions(const std::string& code) {
  const std::array<Support, 9> table{{{" expect(", kExpectFunction},
                                      {" checked(", kChecked},
                                      {" size_of(", kSizeOf},
                                      {" require(", kRequire},
                                      {" copy_all(", kCopyAll},
                                      {" training_modes(", kTrainingModes},
                                      {" prepared(", kPrepared},
                                      {" replayed(", kReplayed},
                                      {"@inference_only", kInferenceOnly}}};
  return needed_by(code, table);
}

}  // namespace kw
