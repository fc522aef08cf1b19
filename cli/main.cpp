#include <algorithm>
#include <functional>
#include <iostream>
#include <string_view>

#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/run.h"
#include "cli/serve.h"
#include "torchrig/core/text.h"

namespace {

namespace cli = torchrig::cli;

struct Arguments {
  cli::RunOptions run;
  cli::ServeOptions serve;
  std::string first;
  std::string second;
  std::string key;
  std::string plan;
  std::string dtype;
  int64_t max_shard_bytes = 0;
  cli::InspectOptions inspect;
  cli::QuantizeOptions quantize;
  bool self_test = false;
  bool count_gpus = false;
  double tolerance = 0;
};

void add_run(CLI::App& app, Arguments& args, std::function<int()>& action) {
  auto* run =
      app.add_subcommand("run", "Run a job on this host: torchrig run -n N -- PROGRAM ARGS...");
  run->add_option("-n,--ranks", args.run.ranks, "Number of processes")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  run->add_option("--max-restarts", args.run.max_restarts, "How often to restart a job that fails")
      ->check(CLI::Range(0, 1'000'000))
      ->capture_default_str();
  run->add_option("--grace", args.run.grace_seconds,
                  "Seconds that ranks may take to end after SIGTERM or SIGINT")
      ->check(CLI::Range(0.0, 1e6))
      ->capture_default_str();
  run->callback([&] {
    if (args.run.command.empty())
      throw CLI::ValidationError("Name a program: torchrig run -n N -- PROGRAM ARGS...");
    action = [&] { return cli::run(args.run); };
  });
}

void add_file_commands(CLI::App& app, Arguments& args, std::function<int()>& action) {
  const auto with_two_files = [&](const char* name, const char* purpose, const char* first,
                                  const char* second) {
    auto* command = app.add_subcommand(name, purpose);
    command->add_option(first, args.first, "A file of weights, or a model's folder")->required();
    command
        ->add_option(second, args.second,
                     std::string_view(second) == "OUT" ? "The file to write" : "Another")
        ->required();
    command->add_option("--key", args.key, "The entry of a nested checkpoint to use");
    return command;
  };
  auto* inspect = app.add_subcommand(
      "inspect", "List a file's tensors and methods, or the checkpoints of a run");
  inspect->add_option("FILE", args.first, "A file of weights, a model's folder, or a run's")
      ->required();
  inspect->add_flag("--json", args.inspect.json, "Print JSON");
  inspect->add_flag("--graph", args.inspect.graph, "Print the graphs of an exported program too");
  inspect
      ->add_flag("--frozen", args.inspect.frozen, "Print them as they are compiled for inference")
      ->needs("--graph");
  inspect
      ->add_option("--disable-pass", args.inspect.disabled_passes, "Print them without this pass")
      ->allow_extra_args(false);
  inspect->callback([&] { action = [&] { return cli::inspect(args.first, args.inspect); }; });

  auto* convert = with_two_files(
      "convert", "Write weights in the format that OUT's extension names", "IN", "OUT");
  convert->add_option("--dtype", args.dtype, "What floating tensors are cast to")
      ->check(CLI::IsMember({"float16", "bfloat16", "float32", "float64"}));
  convert
      ->add_option("--max-shard-size", args.max_shard_bytes,
                   "Write shards of this size, such as 5GB, and an index")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  convert->callback([&] {
    action = [&] {
      return cli::convert(args.first, args.second, args.key, args.dtype, args.max_shard_bytes);
    };
  });

  auto* diff = with_two_files(
      "diff", "Compare weights. Exits with 0 if equal, 1 if not, 2 on an error", "A", "B");
  diff->add_option("--tolerance", args.tolerance,
                   "The largest absolute difference that counts as equal")
      ->check(CLI::NonNegativeNumber);
  diff->callback([&] {
    action = [&] { return cli::diff(args.first, args.second, args.key, args.tolerance); };
  });

  auto* pack = with_two_files("pack", "Write weights as a pack, for fast loading", "IN", "OUT");
  pack->add_option("--plan", args.plan,
                   "A saved plan, which gives the order of use and the groups");
  pack->callback(
      [&] { action = [&] { return cli::pack(args.first, args.second, args.key, args.plan); }; });
}

void add_quantize(CLI::App& app, Arguments& args, std::function<int()>& action) {
  auto* quantize = app.add_subcommand(
      "quantize", "Store the weights of a program's linear layers and embeddings in fewer bits");
  quantize->add_option("IN", args.first, "A .pt2, or a folder of one model's programs")->required();
  quantize->add_option("OUT", args.second, "The file or folder to write")->required();
  quantize->add_option("--dtype", args.quantize.dtype)
      ->check(CLI::IsMember({"int8", "bfloat16"}))
      ->capture_default_str();
  quantize->add_option("--inputs", args.quantize.inputs,
                       "A file of sample inputs by name, on which to print the error");
  quantize->add_option("--method", args.quantize.method, "The method that takes them")
      ->needs("--inputs")
      ->capture_default_str();
  quantize->callback(
      [&] { action = [&] { return cli::quantize(args.first, args.second, args.quantize); }; });
}

#ifdef TORCHRIG_WITH_SERVER
void add_serve(CLI::App& app, cli::ServeOptions& options, std::function<int()>& action) {
  auto* serve = app.add_subcommand(
      "serve", "Serve a folder of models over HTTP, by the Open Inference Protocol");
  serve->footer("If TORCHRIG_TOKEN is set, requests need it as a bearer token.");
  serve->option_defaults()->always_capture_default();
  serve
      ->add_option("DIR", options.folder,
                   "Has NAME.pt2, NAME/model.pt2 or NAME/VERSION/model.pt2, or .pt for TorchScript")
      ->required()
      ->check(CLI::ExistingDirectory);
  serve->add_option("--host", options.host, "The address to listen on");
  serve->add_flag("--allow-no-token", options.allow_no_token,
                  "Serve anyone who reaches an address other than loopback");
  serve->add_option("--port", options.port, "0 takes a free one")->check(CLI::Range(0, 65535));
  const auto add_size = [&](const char* name, int64_t& bytes, const char* purpose,
                            const char* usual, int64_t most) {
    serve->add_option(name, bytes, purpose)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::Range(int64_t{512}, most).description(""))
        ->type_name("SIZE")
        ->default_str(usual);
  };
  add_size("--capacity", options.capacity_bytes,
           "Memory for the weights of all models; by default 4GiB, or half of what is spare", "",
           int64_t{1} << 46);
  add_size("--max-state", options.max_state_bytes,
           "Memory for the states of all sequences; by default 1GiB, or an eighth of what is spare",
           "", int64_t{1} << 46);
  serve->add_option("--max-programs", options.max_programs, "Models whose graphs are kept")
      ->check(CLI::Range(1, 1'000'000));
  serve->add_option("--preload", options.preload, "A model to keep warm")
      ->allow_extra_args(false)
      ->default_str("");
  serve->add_option("--pin", options.pin, "A model to keep warm, and never to evict")
      ->allow_extra_args(false)
      ->default_str("");
  serve->add_option("--log-level", options.log_level)
      ->check(CLI::IsMember({"info", "warning", "error"}));
  serve->add_option("--log-format", options.log_format)->check(CLI::IsMember({"text", "json"}));
  serve
      ->add_option("--workers", options.workers,
                   "Processes that run models; 0 runs them in this one")
      ->check(CLI::Range(0, 256));
  serve->add_option("--device", options.device, "Such as cuda:0");
  serve->add_option("--timeout", options.timeout_seconds, "Seconds that a request may wait and run")
      ->check(CLI::Range(0.001, 1e6));
  serve
      ->add_option("--call-timeout", options.call_seconds,
                   "Seconds after which a worker counts as hung; by default a quarter of --timeout")
      ->check(CLI::Range(0.001, 1e6))
      ->default_str("");
  serve
      ->add_option("--idle-timeout", options.idle_seconds,
                   "Seconds that a connection may be idle, and then take to send a request")
      ->check(CLI::Range(0.001, 1e6));
  serve->add_option("--max-queue", options.max_queue, "Requests that may wait for one model")
      ->check(CLI::Range(1, 1'000'000));
  serve->add_option("--max-connections", options.max_connections)->check(CLI::Range(1, 1'000'000));
  add_size("--max-body", options.max_body_bytes, "The largest request", "64MiB", 1 << 30);
  serve->add_option("--library", options.libraries, "A shared library that registers operators")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false)
      ->default_str("");
  serve->add_flag("--trust-native-code", options.trust_native_code,
                  "Serve AOTInductor packages too");
  serve->callback([&] { action = [&] { return cli::serve(options); }; });
  app.add_subcommand(cli::kWorkerCommand)->group("")->callback([&] {
    action = cli::serve_as_worker;
  });
}
#endif

int run_tool(int argc, char** argv) {
  Arguments args;
  std::function<int()> action;
  CLI::App app("Rigging for LibTorch: runs jobs, serves models, and works on files of weights.",
               "torchrig");
  app.set_version_flag("--version", cli::version_text());
  app.require_subcommand(1);
  add_run(app, args, action);
#ifdef TORCHRIG_WITH_SERVER
  add_serve(app, args.serve, action);
#endif
  add_file_commands(app, args, action);
  add_quantize(app, args, action);
  app.add_subcommand("export", "Export a text model from Hugging Face, with its tokenizer");
  app.add_subcommand("cmake-dir", "Print the folder of the CMake package")->callback([&] {
    action = cli::print_cmake_dir;
  });
  app.add_subcommand("prefix", "Print the folder that has torchrig's include and lib")
      ->callback([&] { action = cli::print_prefix; });
  auto* doctor =
      app.add_subcommand("doctor", "Show what this installation can do, and test it on two ranks");
  doctor->add_flag("--self-test-rank", args.self_test)->group("");
  doctor->add_flag("--count-gpus", args.count_gpus,
                   "Only print the number of GPUs that can be used");
  doctor->callback([&] {
    action = args.count_gpus ? cli::count_gpus : args.self_test ? cli::self_test : cli::doctor;
  });

  if (argc > 1 && std::string_view(argv[1]) == "export")
    return cli::export_with_python({argv + 2, argv + argc});
  // The parser never sees the program's own arguments, so it cannot change them.
  if (argc > 1 && std::string_view(argv[1]) == "run") {
    char** dashes = std::find(argv, argv + argc, std::string_view("--"));
    if (dashes != argv + argc) args.run.command.assign(dashes + 1, argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return action();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run_tool(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "torchrig: " << torchrig::detail::reason(error) << '\n';
    return 2;
  }
}
