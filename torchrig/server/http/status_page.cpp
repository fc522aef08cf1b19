// One page for people, with no script and no outside resource.

#include <iomanip>

#include "torchrig/server/http/report.h"

namespace torchrig::detail {
namespace {

constexpr size_t kMostRowsOnPage = 500;
constexpr size_t kMostLoadedForPage = 25;

constexpr const char* kPageStart = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>torchrig</title><link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark }
body { font: 15px system-ui, sans-serif; margin: 2rem auto; max-width: 72rem; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .35rem .6rem; text-align: right; font-variant-numeric: tabular-nums;
         white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
tbody { border-top: 1px solid #8886 }
pre { margin: .2rem 0; font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere }
.command { background: #8882; padding: .4rem; user-select: all; word-break: break-all }
.problem { color: #d1403a }
</style>
<h1>torchrig</h1>
)";

std::string html_text(const std::string& text) {
  std::string html;
  for (const char c : is_utf8(text) ? text : escape(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    html += is_markup ? concat("&#", int{c}, ';') : std::string(1, c);
  }
  return html;
}

std::string list_of(const std::vector<ServedTensor>& tensors, bool has_types) {
  std::vector<std::string> all;
  all.reserve(tensors.size());
  for (const auto& [name, dtype, shape] : tensors)
    all.push_back(has_types ? name + ": " + describe_served(dtype, shape) : name);
  return comma_list(all, 12);
}

std::string methods_html(const VersionReport& version, const ServedModel& model,
                         const std::string& url, bool has_token) {
  std::string html;
  for (const ServedMethod& method : model.methods) {
    if (!method.problem.empty()) continue;
    const bool has_types = method.binding.has_types();
    const std::string name =
        method.name == model.main_method ? version.name : version.name + ':' + method.name;
    html += concat(
        "<pre>",
        html_text(concat(method.name, '(', list_of(method.binding.client_inputs(), has_types),
                         ") -> ", list_of(method.outputs, has_types))),
        "</pre>");
    if (const std::string command = curl_command(url, name, model, method, has_token);
        !command.empty())
      html += concat("<pre class=command>", html_text(command), "</pre>");
  }
  return html;
}

std::string latency_cells(const RequestStatistics& requests) {
  const int64_t count = requests.success.count + requests.fail.count;
  if (count == 0) return "<td><td>";
  size_t bucket = 0;
  for (int64_t so_far = 0; (so_far += requests.latencies[bucket]) * 100 < count * 99;) ++bucket;
  const auto& ends = RequestStatistics::kLatencies;
  return concat("<td>", std::setprecision(3),
                1e-6 * static_cast<double>(requests.success.ns + requests.fail.ns) /
                    static_cast<double>(count),
                "<td>", std::setprecision(6), bucket < ends.size() ? "under " : "over ",
                1000 * ends[std::min(bucket, ends.size() - 1)]);
}

}  // namespace

HttpReply status_page(const ServerReport& report, Repository& repository, const std::string& url,
                      bool has_token) {
  int64_t resident = 0;
  for (const VersionReport& each : report.versions) resident += each.residency.bytes_in_use;
  std::string html =
      concat(kPageStart, "<p>Weights in memory: ", format_bytes(resident),
             report.capacity_bytes > 0 ? " of " + format_bytes(report.capacity_bytes) : "",
             ". Workers replaced: ", report.worker_restarts,
             ".\n<table><thead><tr><th>Model<th>Version<th>In memory<th>Requests<th>Failed"
             "<th>Requests/s<th>Mean, ms<th>99%, ms<th>Waiting<th>Sequences\n");
  for (size_t i = 0; i < std::min(report.versions.size(), kMostRowsOnPage); ++i) {
    const VersionReport& each = report.versions[i];
    const RequestStatistics& requests = each.requests;
    const auto found = report.loads.find(each.name);
    const Scheduler::Load load = found != report.loads.end() ? found->second : Scheduler::Load();
    html += concat("<tbody><tr><th scope=row>", html_text(each.name), "<td>", each.version, "<td>",
                   format_bytes(each.residency.bytes_in_use), "<td>",
                   format_count(requests.success.count + requests.fail.count), "<td>",
                   format_count(requests.fail.count), "<td>", std::fixed, std::setprecision(1),
                   requests.answers_a_second(), latency_cells(requests), "<td>", load.waiting,
                   "<td>", load.sequences.live, "<tr><td colspan=10>");
    try {
      const bool is_loaded =
          repository.locate(each.name, each.version)[0].record->view().model != nullptr;
      if (is_loaded || i < kMostLoadedForPage || !each.problem.empty())
        html +=
            methods_html(each, repository.find(each.name, each.version).ready(), url, has_token);
    } catch (const StatusError& error) {
      html += concat("<span class=problem>", html_text(error.what()), "</span>");
    }
    html += '\n';
  }
  html += "</table>\n";
  if (report.versions.empty()) html += "<p>There are no models yet.\n";
  if (report.versions.size() > kMostRowsOnPage)
    html += concat("<p>And ", report.versions.size() - kMostRowsOnPage,
                   " more, which POST /v2/repository/index lists.\n");
  if (!report.passed_over.empty()) html += "<h2>Passed over</h2>\n";
  for (size_t i = 0; const auto& [path, why] : report.passed_over) {
    if (++i <= kMostRowsOnPage)
      html += concat("<p><b>", html_text(path), "</b>: ", html_text(why), '\n');
  }
  return {200, std::move(html), "text/html; charset=utf-8",
          "Content-Security-Policy: default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
          "frame-ancestors 'none'\r\n"
          "Cache-Control: no-store\r\n"};
}

}  // namespace torchrig::detail
