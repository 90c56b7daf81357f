// Typed FFI handlers, built against jaxlib's headers. Each distinct signature costs compile time, so most share one.
#include <atomic>
#include <sstream>
#include <thread>

#include "xla/ffi/api/ffi.h"

using namespace xla::ffi;

#define HANDLER(name, function, binding) XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, binding)
#define PLAIN(name)                                                                      \
  static Error name##_(RemainingArgs, RemainingRets, Dictionary);                        \
  HANDLER(name, &name##_, Ffi::Bind().RemainingArgs().RemainingRets().Attrs());          \
  static Error name##_(RemainingArgs args, RemainingRets rets, Dictionary attrs)

template <typename T> T* In(RemainingArgs args, int i) { return (T*)args.get<AnyBuffer>(i)->untyped_data(); }
template <typename T> T* Out(RemainingRets rets, int i) { return (T*)(*rets.get<AnyBuffer>(i))->untyped_data(); }

// Keeps a description of its arguments and attributes for the test to read.
static std::string description;
extern "C" const char* last_description() { return description.c_str(); }

PLAIN(describe) {
  std::ostringstream text;
  for (size_t i = 0; i < args.size() + rets.size(); ++i) {
    AnyBuffer x = i < args.size() ? *args.get<AnyBuffer>(i) : **rets.get<AnyBuffer>(i - args.size());
    text << (i == args.size() ? "-> " : "") << (int)x.element_type() << "[";
    for (int64_t size : x.dimensions()) text << size << ",";
    text << "] ";
  }
  if (auto x = attrs.get<float>("f32")) text << "f32=" << *x << " ";
  if (auto x = attrs.get<double>("f64")) text << "f64=" << *x << " ";
  if (auto x = attrs.get<int8_t>("s8")) text << "s8=" << (int)*x << " ";
  if (auto x = attrs.get<int64_t>("s64")) text << "s64=" << *x << " ";
  if (auto x = attrs.get<uint64_t>("u64")) text << "u64=" << *x << " ";
  if (auto x = attrs.get<bool>("flag")) text << "flag=" << *x << " ";
  if (auto x = attrs.get<std::string_view>("text")) text << "text=" << *x << " ";
  if (auto x = attrs.get<Span<const int32_t>>("array")) {
    text << "array=" << x->size() << ":";
    for (size_t i = x->size() > 3 ? x->size() - 3 : 0; i < x->size(); ++i) text << (*x)[i] << ",";
  }
  if (auto x = attrs.get<Dictionary>("inner")) text << "inner.f32=" << *x->get<float>("f32");
  description = text.str();
  return Error::Success();
}

// Copies the bytes of each argument to the result of the same number.
PLAIN(copy) {
  for (size_t i = 0; i < rets.size(); ++i)
    std::copy_n(In<char>(args, i), args.get<AnyBuffer>(i)->size_bytes(), Out<char>(rets, i));
  return Error::Success();
}

// Adds the last argument's first element to the first of the result, which must lie where the first argument does.
static std::atomic<const void*> last_address;
extern "C" const void* last_read() { return last_address; }

PLAIN(bump) {
  if (In<float>(args, 0) != Out<float>(rets, 0)) return Error::InvalidArgument("not in place");
  for (size_t i = 0; i < args.size(); ++i)
    if ((uintptr_t)In<float>(args, i) % 64) return Error::InvalidArgument("not aligned");
  last_address = In<float>(args, args.size() - 1);
  *Out<float>(rets, 0) += *In<float>(args, args.size() - 1);
  return Error::Success();
}

HANDLER(scale, [](Buffer<F32> x, ResultBuffer<F32> y, float factor) {
  if (x.typed_data()[0] < 0) return Error(ErrorCode::kOutOfRange, "negative");
  for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = factor * x.typed_data()[i];
  return Error::Success();
}, Ffi::Bind().Arg<Buffer<F32>>().Ret<Buffer<F32>>().Attr<float>("factor"));

// Each stage's state is ten times the one before, plus a digit of its own.
static std::atomic<int> alive;
struct Number {
  static TypeId id;
  int value;
  explicit Number(int value) : value(value) { ++alive; }
  ~Number() { --alive; }
};
TypeId Number::id = {};
using NewNumber = ErrorOr<std::unique_ptr<Number>>;
static XLA_FFI_TypeInfo number_info = MakeTypeInfo<Number>();
extern "C" void* number_type_id() { return &Number::id; }
extern "C" void* number_type_info() { return &number_info; }
extern "C" int numbers_alive() { return alive; }

HANDLER(instantiate, [](int32_t start) -> NewNumber {
  if (start < 0) return Unexpected(Error::InvalidArgument("no such start"));
  return std::make_unique<Number>(start);
}, Ffi::BindInstantiate().Attr<int32_t>("start"));
HANDLER(prepare, [](Number* x) -> NewNumber { return std::make_unique<Number>(10 * x->value + 1); },
        Ffi::BindPrepare().Ctx<State<Number>>());
HANDLER(initialize, [](Number* x) -> NewNumber { return std::make_unique<Number>(10 * x->value + 2); },
        Ffi::BindInitialize().Ctx<Prepared<Number>>());
HANDLER(report, [](Number* x, RemainingRets rets) {
  *Out<int>(rets, 0) = x->value;
  return Error::Success();
}, Ffi::Bind().Ctx<Initialized<Number>>().RemainingRets());
HANDLER(count, [](Number* x, RemainingRets rets) {
  *Out<int>(rets, 0) = x->value++;
  return Error::Success();
}, Ffi::Bind().Ctx<State<Number>>().RemainingRets());

// Negates each element in a task of its own, after returning. A zero is an error.
static Future Negate(ThreadPool pool, RemainingArgs args, RemainingRets rets) {
  size_t n = args.get<AnyBuffer>(0)->element_count();
  CountDownPromise promise(n);
  Future future(promise);
  for (size_t i = 0; i < n; ++i) {
    pool.Schedule([=, x = In<float>(args, 0), y = Out<float>(rets, 0), caller = std::this_thread::get_id()]() mutable {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      y[i] = std::this_thread::get_id() == caller ? 0 : -x[i];
      promise.CountDown(x[i] == 0 ? Error::Internal("a zero") : Error::Success());
    });
  }
  return future;
}
HANDLER(negate_later, Negate, Ffi::Bind().Ctx<ThreadPool>().RemainingArgs().RemainingRets());

HANDLER(context, [](RunId run, int32_t ordinal, ThreadPool pool, ScratchAllocator scratch, RemainingRets rets) {
  int* out = Out<int>(rets, 0);
  out[0] = run.run_id;
  out[1] = ordinal;
  out[2] = pool.num_threads();
  out[3] = (uintptr_t)*scratch.Allocate(100, 4096) % 4096;
  return Error::Success();
}, Ffi::Bind().Ctx<RunId>().Ctx<DeviceOrdinal>().Ctx<ThreadPool>().Ctx<ScratchAllocator>().RemainingRets());

HANDLER(needs_stream, [](void*) { return Error::Success(); }, Ffi::Bind().Ctx<PlatformStream<void*>>());

extern "C" XLA_FFI_Error* needs_internals(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return copy(frame);
  return *((XLA_FFI_Error** (*const*)(void*))frame->api->internal_api)[6](frame->ctx);
}

extern "C" XLA_FFI_Error* from_the_future(XLA_FFI_CallFrame* frame) {
  ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata->api_version.minor_version = 99;
  return nullptr;
}

extern "C" void untyped_negate(void* out, const void** in) { *(float*)out = -*(const float*)in[0]; }
