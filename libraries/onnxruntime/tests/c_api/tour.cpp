// An ordinary program on onnxruntime's C++ header. It must print the same on both runtimes.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <set>
#include <thread>

namespace {

Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "tour");  // Before `main`, as many programs have it.
Ort::AllocatorWithDefaultOptions allocator;
const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);

template <class Items>
void show(const char* label, const Items& items) {
  std::cout << label << ":";
  for (const auto& item : items) {
    std::cout << " " << item;
  }
  std::cout << "\n";
}

template <class Body>
void show_failure(const char* label, Body body) {
  try {
    body();
    std::cout << label << ": no error\n";
  } catch (const Ort::Exception& error) {
    std::cout << label << ": error " << error.GetOrtErrorCode() << "\n";
  }
}

template <class Element>
Ort::Value over(std::vector<Element>& elements, std::vector<int64_t> shape) {
  return Ort::Value::CreateTensor(host, elements.data(), elements.size(), shape.data(),
                                  shape.size());
}

template <class Element>
std::vector<Element> elements_of(const Ort::Value& value) {
  const Element* first = value.GetTensorData<Element>();
  return std::vector(first, first + value.GetTensorTypeAndShapeInfo().GetElementCount());
}

template <class... Values>
std::vector<Ort::Value> list(Values... values) {
  std::vector<Ort::Value> all;
  (all.push_back(std::move(values)), ...);
  return all;
}

std::vector<Ort::Value> run(Ort::Session& session, std::vector<const char*> input_names,
                            const std::vector<Ort::Value>& inputs, std::vector<const char*> wanted,
                            const Ort::RunOptions& options = Ort::RunOptions(nullptr)) {
  return session.Run(options, input_names.data(), inputs.data(), inputs.size(), wanted.data(),
                     wanted.size());
}

Ort::Session open(const std::filesystem::path& path) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(2).SetGraphOptimizationLevel(ORT_ENABLE_ALL).DisableMemPattern();
  return {env, path.c_str(), options};
}

void show_type(const Ort::TypeInfo& type) {
  std::cout << "kind " << type.GetONNXType() << "\n";
  if (type.GetONNXType() == ONNX_TYPE_TENSOR) {
    const auto tensor = type.GetTensorTypeAndShapeInfo();
    std::cout << "element " << tensor.GetElementType() << "\n";
    show("shape", tensor.GetShape());
    show("names", tensor.GetSymbolicDimensions());
  } else if (type.GetONNXType() == ONNX_TYPE_SEQUENCE) {
    show_type(type.GetSequenceTypeInfo().GetSequenceElementType());
  } else if (type.GetONNXType() == ONNX_TYPE_MAP) {
    std::cout << "key " << type.GetMapTypeInfo().GetMapKeyType() << "\n";
    show_type(type.GetMapTypeInfo().GetMapValueType());
  } else if (type.GetONNXType() == ONNX_TYPE_OPTIONAL) {
    show_type(type.GetOptionalTypeInfo().GetOptionalElementType());
  }
}

void show_inputs(const Ort::Session& session) {
  show("inputs", session.GetInputNames());
  for (size_t index = 0; index < session.GetInputCount(); ++index) {
    show_type(session.GetInputTypeInfo(index));
  }
}

void descriptions() {
  std::ifstream file("described.onnx", std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  Ort::Session session(env, bytes.data(), bytes.size(), Ort::SessionOptions());
  show_inputs(session);
  show("outputs", session.GetOutputNames());
  show_type(session.GetOutputTypeInfo(0));
  show("initializers", session.GetOverridableInitializerNames());
  show_type(session.GetOverridableInitializerTypeInfo(0));

  const auto metadata = session.GetModelMetadata();
  std::cout << metadata.GetProducerNameAllocated(allocator).get() << "|"
            << metadata.GetGraphNameAllocated(allocator).get() << "|"
            << metadata.GetDomainAllocated(allocator).get() << "|"
            << metadata.GetDescriptionAllocated(allocator).get() << "|" << metadata.GetVersion()
            << "|" << metadata.LookupCustomMetadataMapAllocated("size", allocator).get() << "|"
            << !metadata.LookupCustomMetadataMapAllocated("absent", allocator) << "\n";
  std::set<std::string> keys;
  for (const auto& key : metadata.GetCustomMetadataMapKeysAllocated(allocator)) {
    keys.insert(key.get());
  }
  show("keys", keys);
}

void options() {
  Ort::SessionOptions first;
  first.AddConfigEntry("mine", "1").AddFreeDimensionOverrideByName("batch", 2);
  std::vector<float> bias = {10, 20, 30}, x(6, 1);
  const auto weights = over(bias, {3});
  first.AddInitializer("bias", weights);
  auto second = first.Clone();
  second.AddConfigEntry("yours", "2");
  std::cout << first.HasConfigEntry("yours") << second.GetConfigEntry("mine") << "\n";
  Ort::Session session(env, ORT_TSTR("described.onnx"), second);
  show("fixed", session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape());
  show("sum", elements_of<float>(run(session, {"x"}, list(over(x, {2, 3})), {"sum"})[0]));

  Ort::RunOptions each;
  each.SetRunTag("tag").SetRunLogSeverityLevel(3).AddConfigEntry("key", "value");
  std::cout << each.GetRunTag() << each.GetRunLogSeverityLevel() << each.GetConfigEntry("key")
            << "\n";
}

void tensors() {
  auto session = open("described.onnx");
  std::vector<float> x = {1, 2, 3, 4, 5, 6}, bias = {-1, -1, -1}, nothing;
  const auto inputs = list(over(x, {2, 3}), over(bias, {3}));
  auto outputs = run(session, {"x", "bias"}, inputs, {"shape", "sum"});
  show("shape", elements_of<int64_t>(outputs[0]));
  std::cout << outputs[1].At<float>({1, 2}) << " " << outputs[1].GetTensorSizeInBytes() << " "
            << outputs[1].GetTensorMemoryInfo().GetAllocatorName() << "\n";
  x[0] = 100;  // A value shows its memory as that is now.
  show("again", elements_of<float>(run(session, {"x", "bias"}, inputs, {"sum"})[0]));
  show("fed back",
       elements_of<float>(run(session, {"x"}, list(std::move(outputs[1])), {"sum"})[0]));
  show_type(run(session, {"x"}, list(over(nothing, {0, 3})), {"sum"})[0].GetTypeInfo());

  auto narrow = open("narrow.onnx");
  uint8_t packed[] = {0xE6, 0x04};
  bool flag = true;
  const int64_t three = 3;
  std::vector<Ort::Float16_t> half = {Ort::Float16_t(1.5f), Ort::Float16_t(-2.0f)};
  outputs = run(
      narrow, {"x", "half", "flag"},
      list(Ort::Value::CreateTensor(host, packed, 2, &three, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4),
           over(half, {2}), Ort::Value::CreateTensor(host, &flag, 1, nullptr, 0)),
      {"y", "back", "same", "other"});
  show("wide", elements_of<float>(outputs[0]));
  const auto* back = static_cast<const uint8_t*>(outputs[1].GetTensorRawData());
  show("packed", std::vector<int>{back[0], back[1] & 15});
  show("half", std::vector{elements_of<Ort::Float16_t>(outputs[2])[1].ToFloat()});
  show("flag", elements_of<bool>(outputs[3]));
}

void strings() {
  auto session = open("strings.onnx");
  const int64_t three = 3;
  auto x = Ort::Value::CreateTensor(allocator, &three, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  const char* words[] = {"größe", "", "old"};
  x.FillStringTensor(words, 3);
  x.FillStringTensorElement("new", 2);
  x.GetResizedStringTensorElementBuffer(1, 1)[0] = '!';
  const auto y = std::move(run(session, {"x"}, list(std::move(x)), {"y"})[0]);
  std::string joined(y.GetStringTensorDataLength(), ' ');
  std::vector<size_t> offsets(6);
  y.GetStringTensorContent(joined.data(), joined.size(), offsets.data(), offsets.size());
  std::cout << joined << " " << y.GetStringTensorElement(3) << "\n";
  show("offsets", offsets);
}

void containers() {
  auto session = open("containers.onnx");
  show_inputs(session);
  std::vector<float> first = {1, 2}, values = {0.5, 1.5}, scores = {0.25, 0.75}, one = {1};
  std::vector<int64_t> keys = {9, 7};
  const auto inputs = list(Ort::Value::CreateSequence(list(over(first, {2}))),
                           Ort::Value::CreateMap(over(keys, {2}), over(values, {2})),
                           over(scores, {1, 2}), over(one, {1}));
  values[0] = 100;  // The map has its own copy.
  const auto outputs = run(session, {"list", "table", "scores", "maybe"}, inputs,
                           {"longer", "dense", "named", "has"});
  std::cout << outputs[0].GetCount() << " " << outputs[0].IsTensor() << "\n";
  show("last", elements_of<float>(outputs[0].GetValue(1, allocator)));
  show("dense", elements_of<float>(outputs[1]));
  const auto named = outputs[2].GetValue(0, allocator);
  std::cout << named.GetValue(0, allocator).GetStringTensorElement(0) << "\n";
  show("scores", elements_of<float>(named.GetValue(1, allocator)));
  show_type(outputs[2].GetTypeInfo());
  show("has", elements_of<bool>(outputs[3]));
}

void empty_values() {
  auto session = open("empty.onnx");
  const auto outputs = run(session, {}, {}, {"list", "maybe"});
  std::cout << outputs[0].GetCount() << " " << outputs[1].HasValue() << "\n";
  show_type(outputs[0].GetTypeInfo());
}

void weights_in_memory() {
  std::vector<float> weights = {5, 6}, x = {1, 1};
  Ort::SessionOptions by_name, by_file;
  const auto values = list(over(weights, {2}));
  by_name.AddExternalInitializers({"w"}, values);
  by_file.AddExternalInitializersFromFilesInMemory(
      {ORT_TSTR("absent.bin")}, {reinterpret_cast<char*>(weights.data())}, {sizeof(float[2])});
  for (const auto* options : {&by_name, &by_file}) {
    Ort::Session session(env, ORT_TSTR("external.onnx"), *options);
    show("weighted", elements_of<float>(run(session, {"x"}, list(over(x, {2})), {"y"})[0]));
  }
}

void deleter() {
  OrtAllocator owner{.version = ORT_API_VERSION};
  owner.Info = [](const OrtAllocator*) -> const OrtMemoryInfo* { return host; };
  owner.Free = [](OrtAllocator*, void* x) { std::cout << "freed " << *static_cast<float*>(x); };
  float x = 4;
  const auto value = Ort::Value::CreateTensor(&owner, &x, sizeof x, nullptr, 0,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  show("owned", elements_of<float>(value));
}

// A few bytes are copied into the caller's buffer, and many are written there.
void given_outputs(int64_t size) {
  auto session = open("relu.onnx");
  std::vector<float> x(size, -1), y(size, 7);
  x.back() = 5;
  const auto input = over(x, {size});
  auto output = over(y, {size}), shorter = over(y, {size - 1});
  const char *input_name = "x", *output_name = "y";
  session.Run({}, &input_name, &input, 1, &output_name, &output, 1);
  std::cout << y.front() << " " << y.back() << "\n";
  try {
    session.Run({}, &input_name, &input, 1, &output_name, &shorter, 1);
  } catch (const Ort::Exception&) {
    std::cout << "another shape is refused\n";
  }
}

// A decoder's cache, bound as an input and as an output.
void shared_buffers(int64_t length) {
  auto session = open("cache.onnx");
  std::vector<float> token(64), keys(length * 64), values(length * 64);
  std::vector<int32_t> last = {0}, total = {1};
  Ort::IoBinding binding(session);
  for (const char* name : {"q", "k", "v"}) {
    binding.BindInput(name, over(token, {1, 1, 64}));
  }
  binding.BindInput("last", over(last, {1}));
  binding.BindInput("total", over(total, {}));
  binding.BindOutput("y", host);
  binding.BindInput("keys", over(keys, {1, 1, length, 64}));
  binding.BindOutput("new_keys", over(keys, {1, 1, length, 64}));
  binding.BindInput("values", over(values, {1, 1, length, 64}));
  binding.BindOutput("new_values", over(values, {1, 1, length, 64}));
  for (; last[0] < 3; ++last[0], ++total[0]) {
    std::fill(token.begin(), token.end(), 0.125f * total[0]);
    session.Run({}, binding);
    std::cout << std::round(1000 * elements_of<float>(binding.GetOutputValues()[0])[5]) << "\n";
  }
  show("cache", std::vector{keys[0], keys[64], values[128], values[192]});
  show("bound", binding.GetOutputNames());
  binding.ClearBoundOutputs();
  show("cleared", binding.GetOutputNames());
}

void asynchronous_and_terminated() {
  auto relu = open("relu.onnx");
  std::vector<float> x = {-3};
  const auto inputs = list(over(x, {1}));
  for (const char* wanted : {"y", "absent"}) {
    const char* name = "x";
    Ort::Value output(nullptr);
    std::promise<std::string> told;
    const auto tell = [](void* promise, OrtValue**, size_t count, OrtStatus* status) {
      static_cast<decltype(told)*>(promise)->set_value(
          std::to_string(count) + (Ort::Status(status).IsOK() ? " outputs" : " and an error"));
    };
    const Ort::RunOptions options;
    relu.RunAsync(options, &name, inputs.data(), 1, &wanted, &output, 1, tell, &told);
    std::cout << told.get_future().get() << "\n";
    show("later", output ? elements_of<float>(output) : std::vector<float>());
  }

  auto endless = open("endless.onnx");
  Ort::RunOptions options;
  std::thread stopper([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    options.SetTerminate();
  });
  show_failure("terminated", [&] { run(endless, {"x"}, inputs, {"y"}, options); });
  stopper.join();
  options.UnsetTerminate();
  show_failure("resumed", [&] { run(relu, {"x"}, inputs, {"y"}, options); });
}

void profile() {
  Ort::SessionOptions options;
  options.EnableProfiling(ORT_TSTR("tour"));
  Ort::Session session(env, ORT_TSTR("relu.onnx"), options);
  std::vector<float> x = {1};
  run(session, {"x"}, list(over(x, {1})), {"y"});
  std::ifstream file(session.EndProfilingAllocated(allocator).get());
  const std::string text(std::istreambuf_iterator<char>(file), {});
  std::cout << "profiled " << (text.find("model_run") != text.npos) << "\n";
}

void failures() {
  auto session = open("described.onnx");
  std::vector<float> x(6);
  std::vector<int64_t> integers(6);
  show_failure("no file", [] { open("absent.onnx"); });
  show_failure("wrong name", [&] { run(session, {"z"}, list(over(x, {2, 3})), {"sum"}); });
  show_failure("wrong type", [&] { run(session, {"x"}, list(over(integers, {2, 3})), {"sum"}); });
  show_failure("wrong shape", [&] { run(session, {"x"}, list(over(x, {3, 2})), {"sum"}); });
  show_failure("wrong output", [&] { run(session, {"x"}, list(over(x, {2, 3})), {"z"}); });
  show_failure("no output", [&] { run(session, {"x"}, list(over(x, {2, 3})), {}); });
  show_failure("short buffer", [&] { over(x, {7}); });
  show_failure("negative size", [&] { over(x, {-1}); });
  show_failure("no provider", [] { Ort::SessionOptions().AppendExecutionProvider("misspelt"); });
}

}  // namespace

int main() try {
  std::cerr << Ort::GetBuildInfoString() << "\n";
  std::cout << std::ranges::count(Ort::GetAvailableProviders(), "CPUExecutionProvider") << "\n";
  descriptions();
  options();
  tensors();
  strings();
  containers();
  empty_values();
  weights_in_memory();
  deleter();
  given_outputs(4);
  given_outputs(1 << 20);
  shared_buffers(4);
  shared_buffers(4096);
  asynchronous_and_terminated();
  profile();
  failures();
  std::cout << "the end\n";
} catch (const Ort::Exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
