#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <string>

#include "api/metrics.h"

namespace lockstep {

// An empty name means that those dashboards have no such metric.
struct DashboardNames {
  std::string sglang;
  std::string vllm;
};

// Every metric is kept under either set of names; those without a name are just not shown.
class MetricRegistry {
 public:
  using Counter = prometheus::Counter;
  using Gauge = prometheus::Gauge;
  using Histogram = prometheus::Histogram;

  MetricRegistry(MetricNames names, const std::string& model_name)
      : names_(names), labels_{{"model_name", model_name}} {}

  prometheus::Family<Counter>& counters(const DashboardNames& name, const char* help) {
    return family(prometheus::BuildCounter(), name, help);
  }

  Counter& counter(const DashboardNames& name, const char* help) {
    return counters(name, help).Add({});
  }

  prometheus::Family<Gauge>& gauges(const DashboardNames& name, const char* help) {
    return family(prometheus::BuildGauge(), name, help);
  }

  Gauge& gauge(const DashboardNames& name, const char* help) { return gauges(name, help).Add({}); }

  Histogram& times(const DashboardNames& name, const char* help) {
    return family(prometheus::BuildHistogram(), name, help).Add({}, buckets(1000, 7));
  }

  Histogram& lengths(const DashboardNames& name, const char* help) {
    return family(prometheus::BuildHistogram(), name, help).Add({}, buckets(1, 6));
  }

  std::string text() const { return prometheus::TextSerializer().Serialize(shown_.Collect()); }

 private:
  // 1, 2 and 5 times each power of ten.
  static Histogram::BucketBoundaries buckets(double scale, int decades) {
    Histogram::BucketBoundaries bounds;
    for (double power = 1; decades > 0; --decades, power *= 10) {
      for (const int step : {1, 2, 5}) bounds.push_back(step * power / scale);
    }
    return bounds;
  }

  template <class Metric>
  prometheus::Family<Metric>& family(prometheus::detail::Builder<Metric> builder,
                                     const DashboardNames& name, const char* help) {
    const std::string& chosen = names_ == MetricNames::kSglang ? name.sglang : name.vllm;
    builder.Help(help).Labels(labels_);
    if (!chosen.empty()) return builder.Name(chosen).Register(shown_);
    return builder.Name(name.sglang + name.vllm).Register(hidden_);
  }

  MetricNames names_;
  prometheus::Labels labels_;
  prometheus::Registry shown_;
  prometheus::Registry hidden_;
};

}  // namespace lockstep
