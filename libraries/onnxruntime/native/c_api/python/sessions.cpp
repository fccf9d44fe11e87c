// Opening a model, and asking about it.
#include "c_api/python/shared.h"

namespace epkit::c_api {
namespace {

// From the tuple that `describe` in Python gives.
OrtTypeInfo read_type(const Object& described) {
  OrtTypeInfo type;
  type.kind = static_cast<ONNXType>(described[0].integer());
  const auto element_type = static_cast<ONNXTensorElementDataType>(described[1].integer());
  const Object inside = described[2];
  if (type.kind == ONNX_TYPE_TENSOR) {
    type.tensor = {element_type, !inside.is_none(), {}, {}};
    for (size_t axis = 0; type.tensor.has_shape && axis < inside.size(); ++axis) {
      type.tensor.shape.push_back(inside[axis][0].integer());
      type.tensor.names.push_back(inside[axis][1].text());
    }
  } else if (type.kind != ONNX_TYPE_UNKNOWN) {
    const auto element = std::make_shared<OrtTypeInfo>(read_type(inside));
    type.sequence.element = type.optional.element = type.map.element = element;
    type.map.key = element_type;
  }
  return type;
}

std::vector<Port> read_ports(const Object& described) {
  std::vector<Port> ports;
  for (size_t index = 0; index < described.size(); ++index) {
    ports.push_back({described[index][0].text(), read_type(described[index][1])});
  }
  return ports;
}

OrtSession* open(const OrtEnv& env, const Object& model, const OrtSessionOptions* options) {
  const auto session = call("Session", model, options ? *options->options : call("Options"),
                            env.threading.threads, env.threading.flushes_denormals);
  const auto ports = session.call_method("ports");
  return new OrtSession{Held(session),        Held(session.attribute("run")),
                        read_ports(ports[0]), read_ports(ports[1]),
                        read_ports(ports[2]), std::make_shared<AsyncRuns>()};
}

Object path_of(std::string_view path) {
  return Object::take(PyUnicode_DecodeFSDefaultAndSize(path.data(), path.size()));
}

[[maybe_unused]] Object path_of(std::wstring_view path) {
  return python::to_python(path);
}

// A copy, since the caller may free its own, and the session may need to plan again.
Object bytes_of(const void* data, size_t size) {
  const auto bytes = items(static_cast<const char*>(data), size, "the model");
  if (size > PY_SSIZE_T_MAX) {
    invalid("no model has " + std::to_string(size) + " bytes");
  }
  return Object::take(PyBytes_FromStringAndSize(bytes.data(), size));
}

Object inner(const OrtSession& session) {
  return (*session.session).attribute("inner");
}

template <std::vector<Port> OrtSession::* ports>
struct Ports {
  static const Port& at(const OrtSession& session, size_t index) {
    check_index(index, (session.*ports).size());
    return (session.*ports)[index];
  }

  static constexpr auto count = [](const OrtSession& session, size_t& out) {
    out = (session.*ports).size();
  };
  static constexpr auto name = [](const OrtSession& session, size_t index, OrtAllocator& allocator,
                                  char*& out) {
    out = copy_text(at(session, index).name, allocator);
  };
  static constexpr auto type = [](const OrtSession& session, size_t index, OrtTypeInfo*& out) {
    out = new OrtTypeInfo(at(session, index).type);
  };
};

void serve_lifetime(OrtApi& api) {
  SERVE_WITH_GIL(CreateSession) = [](const OrtEnv& env, Path path, const OrtSessionOptions* options,
                                     OrtSession*& out) { out = open(env, path_of(path), options); };
  SERVE_WITH_GIL(CreateSessionWithPrepackedWeightsContainer) =
      [](const OrtEnv& env, Path path, const OrtSessionOptions* options,
         OrtPrepackedWeightsContainer*,
         OrtSession*& out) { out = open(env, path_of(path), options); };
  SERVE_WITH_GIL(CreateSessionFromArray) = [](const OrtEnv& env, const void* data, size_t size,
                                              const OrtSessionOptions* options, OrtSession*& out) {
    out = open(env, bytes_of(data, size), options);
  };
  SERVE_WITH_GIL(CreateSessionFromArrayWithPrepackedWeightsContainer) =
      [](const OrtEnv& env, const void* data, size_t size, const OrtSessionOptions* options,
         OrtPrepackedWeightsContainer*,
         OrtSession*& out) { out = open(env, bytes_of(data, size), options); };
  // At exit this is turned away, and the session stays for the runs that may still be queued.
  SERVE_WITH_GIL(ReleaseSession) = [](OrtSession& session) {
    const std::unique_ptr<OrtSession> owned(&session);
    {
      const python::WithoutGil released;
      session.async_runs->wait();
    }
    (*session.session).call_method("close");
  };
}

void serve_descriptions(PythonApi& api) {
  using Inputs = Ports<&OrtSession::inputs>;
  using Outputs = Ports<&OrtSession::outputs>;
  using Initializers = Ports<&OrtSession::initializers>;
  SERVE(SessionGetInputCount) = Inputs::count;
  SERVE(SessionGetInputName) = Inputs::name;
  SERVE(SessionGetInputTypeInfo) = Inputs::type;
  SERVE(SessionGetOutputCount) = Outputs::count;
  SERVE(SessionGetOutputName) = Outputs::name;
  SERVE(SessionGetOutputTypeInfo) = Outputs::type;
  SERVE(SessionGetOverridableInitializerCount) = Initializers::count;
  SERVE(SessionGetOverridableInitializerName) = Initializers::name;
  SERVE(SessionGetOverridableInitializerTypeInfo) = Initializers::type;

  SERVE_WITH_GIL(SessionGetModelMetadata) = [](const OrtSession& session, OrtModelMetadata*& out) {
    const auto given = inner(session).call_method("get_modelmeta");
    const auto text = [&](const char* name) { return given.attribute(name).text(); };
    OrtModelMetadata metadata{text("producer_name"),
                              text("graph_name"),
                              text("graph_description"),
                              text("domain"),
                              text("description"),
                              given.attribute("version").integer(),
                              {}};
    const auto custom = Object::take(PyDict_Items(given.attribute("custom_metadata_map").get()));
    for (size_t index = 0; index < custom.size(); ++index) {
      metadata.custom[custom[index][0].text()] = custom[index][1].text();
    }
    out = new OrtModelMetadata(std::move(metadata));
  };
  SERVE_WITH_GIL(EpkitGetPlacement) = [](const OrtSession& session, OrtAllocator& allocator,
                                         char*& out) {
    out = copy_text(inner(session).attribute("placement").call_method("to_json").text(), allocator);
  };
  SERVE_WITH_GIL(EpkitGetLastRun) = [](const OrtSession& session, OrtAllocator& allocator,
                                       char*& providers, int& fell_back) {
    const auto last = (*session.session).call_method("last_run");
    fell_back = last[1].integer();
    providers = copy_text(last[0].text(), allocator);
  };
}

void serve_profiles(PythonApi& api) {
  SERVE_WITH_GIL(EpkitStartProfile) = [](OrtSession& session, std::string_view path) {
    inner(session).call_method("start_profiling", path_of(path));
  };
  SERVE_WITH_GIL(EpkitStopProfile) = [](OrtSession& session) {
    inner(session).call_method("end_profiling");
  };
  SERVE_WITH_GIL(SessionEndProfiling) = [](OrtSession& session, OrtAllocator& allocator,
                                           char*& out) {
    out = copy_text(inner(session).call_method("end_profiling").text(), allocator);
  };
  SERVE_WITH_GIL(SessionGetProfilingStartTimeNs) = [](const OrtSession& session, uint64_t& out) {
    out = inner(session).call_method("get_profiling_start_time_ns").integer();
  };
}

}  // namespace

void serve_sessions(PythonApi& api) {
  serve_lifetime(api);
  serve_descriptions(api);
  serve_profiles(api);
}

}  // namespace epkit::c_api
