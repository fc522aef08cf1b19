#pragma once

namespace torchrig::detail {

// Reaches a private member of a LibTorch class that has no accessor. An explicit instantiation,
// `template struct Expose<struct Name, &Class::member>`, may name such a member, and then
// `member_of(MemberTag<Name>())` returns the pointer. A renamed member fails to compile.

#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif
template <typename Name>
struct MemberTag {
  friend auto member_of(MemberTag tag);
};
#pragma GCC diagnostic pop

template <typename Name, auto Member>
struct Expose {
  friend auto member_of(MemberTag<Name> /*tag*/) { return Member; }
};

}  // namespace torchrig::detail
