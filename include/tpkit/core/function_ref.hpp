#pragma once

#include <utility>

namespace tpkit::detail {

template <class Signature>
class FunctionRef;

/// A parameter for any callable that outlives the call, as C++26's `std::function_ref`. Unlike
/// `std::function` it never allocates, and it is quick to compile.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable) : callable_(&callable), call_(call<Callable>) {}

  Result operator()(Arguments... arguments) const {
    return call_(callable_, std::forward<Arguments>(arguments)...);
  }

 private:
  template <class Callable>
  static Result call(const void* callable, Arguments... arguments) {
    return (*static_cast<const Callable*>(callable))(std::forward<Arguments>(arguments)...);
  }

  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace tpkit::detail
