#include "core/sites.h"

#include <algorithm>

#include "core/summary.h"

namespace halfwatch::detail {

double reach_of(const Stats& stats, double limit, bool mask) {
  if ((mask ? stats.pos_inf : infinite(stats)) > 0) return std::numeric_limits<double>::infinity();
  return (mask ? std::fmax(stats.max, 0.0) : peak(stats)) / limit;
}

void SiteTable::add(std::string_view scope, std::string_view op, std::string_view dtype,
                    int64_t calls, const Stats& stats, double headroom) {
  key_.assign(op).append(1, '\0').append(dtype).append(1, '\0').append(scope);
  const auto found = index_.find(key_);
  if (found != index_.end()) {
    Site& site = sites_[found->second];
    site.calls += calls;
    accumulate(site.stats, stats);
    site.headroom = std::min(site.headroom, headroom);
  } else if (sites_.size() < capacity_) {
    index_.emplace(key_, sites_.size());
    sites_.push_back(
        {std::string(scope), std::string(op), std::string(dtype), calls, stats, headroom});
  } else {
    dropped_ += calls;
  }
}

std::vector<Site> SiteTable::sorted() const {
  std::vector<Site> sites = sites_;
  std::ranges::stable_sort(sites, {}, &Site::headroom);
  return sites;
}

}  // namespace halfwatch::detail
