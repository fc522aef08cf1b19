#pragma once

#include <map>

#include "torchrig/exported/values.h"
#include "torchrig/graph/expression.h"
#include "torchrig/graph/graph.h"

namespace torchrig::detail {

/// What a file says of a program's flat inputs and outputs.
struct DeclaredValues {
  struct Value {
    std::string name;
    ValueInfo type;
    std::optional<c10::IValue> fixed = {};
  };

  std::vector<Value> inputs;
  std::vector<Value> outputs;
  /// The least and the most that a size may be, by its text.
  std::map<std::string, std::pair<int64_t, int64_t>> ranges;
  /// Conditions on the inputs, in Python.
  std::vector<std::string> guards;
};

/// What a program's flat inputs and outputs were at export, and the conditions that its graph rests
/// on. A graph that is run outside them may give wrong numbers without an error.
class Signature {
 public:
  explicit Signature(const DeclaredValues& declared);

  const std::vector<ExportedValue>& inputs() const { return inputs_; }
  const std::vector<ExportedValue>& outputs() const { return outputs_; }

  /// Throws unless the program holds for these inputs. A floating one may also have a dtype that
  /// `accepts`. An int that stands for a float, or the reverse, is converted.
  void check(std::vector<c10::IValue>& inputs,
             const std::function<bool(at::ScalarType)>& accepts) const;

 private:
  /// A number that is read off an input.
  struct Measure {
    enum class Kind : uint8_t { Number, Size, Stride, Offset };
    size_t input;
    Kind kind;
    int64_t dimension = 0;

    c10::IValue of(const std::vector<c10::IValue>& inputs) const;
  };
  /// A measure must equal an expression. The first rule with a symbol finds its value.
  struct Rule {
    Measure measure;
    Expression expected;
    ExportedSize size;
    std::optional<size_t> finds = {};
  };

  void add_rules(size_t input, const Shape& sizes);
  void order_rules();
  void read_guard(const std::string& code);
  size_t find_measure(const std::vector<std::string>& path);

  void check_kind(size_t index, c10::IValue& value,
                  const std::function<bool(at::ScalarType)>& accepts) const;
  void check_sizes(const std::vector<c10::IValue>& inputs) const;
  void check_guards(const std::vector<c10::IValue>& inputs) const;
  [[noreturn]] void reject(size_t index, const c10::IValue& given,
                           const std::string& more = "") const;

  std::vector<ExportedValue> inputs_;
  std::vector<ExportedValue> outputs_;
  std::vector<std::string> symbols_;
  std::map<std::string, size_t> symbol_by_name_;
  std::vector<Rule> rules_;
  /// The variables of the guards, and their names.
  std::vector<Measure> measures_;
  std::vector<std::string> measure_names_;
  std::map<std::string, size_t> input_by_name_;
  std::vector<Expression> guards_;
};

}  // namespace torchrig::detail
