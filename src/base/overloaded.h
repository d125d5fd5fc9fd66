// A helper for the protocol's messages, reports and actions, which are variants.

#ifndef STAYLINE_BASE_OVERLOADED_H_
#define STAYLINE_BASE_OVERLOADED_H_

namespace stayline {

// A visitor for std::visit, made of one lambda for each alternative.
template <typename... Lambdas>
struct Overloaded : Lambdas... {
  using Lambdas::operator()...;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_OVERLOADED_H_
