#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/layers/tokens.hpp"
#include "tpkit/models/h3/request.hpp"
#include "tpkit/partition/segments.hpp"

namespace tpkit::detail {

/// A rank's tokens of a clip. At each step, tokens of one kind share a modulation; the kinds are
/// H3's three tags (video, text and audio), and keyframes.
template <Communicator Comm>
class H3ClipShare {
 public:
  H3ClipShare(const Mesh<Comm>& mesh, const H3Clip& clip)
      : mesh_(mesh), clip_(clip), tokens_(mesh.tokens(clip.tokens())) {}

  const H3Clip& clip() const { return clip_; }
  const TokenShare& tokens() const { return tokens_; }

  /// This rank's tokens within a `part` of the clip, counted from the part's start.
  Range rows_of(Range part) const { return rows_within(tokens_.own, part); }

  /// Where this rank's tokens of `part` lie among all its tokens, tagged with timestep index
  /// `time`.
  Segment segment(Range part, Index time) const {
    const Index start = rows_of({0, part.start}).size();
    return {start, start + rows_of(part).size(), time};
  }

  /// Uploads this rank's tokens of a `part`, given the host `rows` of all the part's tokens.
  Tensor scatter(const Tensor& rows, Range part) const {
    return upload(mesh_.device(), rows.slice(0, rows_of(part)));
  }

  /// Undoes `scatter`. All ranks must call it.
  Tensor gather(const Tensor& own, Range part) const {
    Ranges shares;
    for (const Ranges& held : token_owners(mesh_, tokens_))
      shares.push_back(rows_within(held, part));
    return mesh_.device().download(all_gather_along_dim(mesh_.replica(), own, 0, shares));
  }

  /// i64 [own tokens] on the device: the kind of each. `text_tags` may be absent.
  Tensor kinds(const Tensor& text_tags) const {
    std::vector<Index> all = to_values<Index>(text_tags);
    all.resize(to_size(clip_.text().stop), text);
    all.resize(to_size(clip_.keyframes().stop), keyframe);
    all.resize(to_size(clip_.audio().stop), audio);
    all.resize(to_size(clip_.video().stop), video);
    return scatter(from_values(all), {0, clip_.tokens()});
  }

  /// A modulation table has a row for each tag at each of the `H3Schedule::times` of each step.
  /// Returns the table row of each token kind at each step, as i64 [steps * kinds] on the device.
  Tensor modulation_rows(Index steps) const {
    std::vector<Index> rows;
    for (Index step = 0; step < steps; ++step) {
      const auto row = [&](Index time, Index tag) { return 3 * (3 * step + time) + tag; };
      rows.insert(rows.end(), {row(0, video), row(0, text), row(1, audio)});
      if (!clip_.keyframes().empty()) rows.push_back(row(2, video));
    }
    return upload(mesh_.device(), from_values(rows));
  }

 private:
  enum Kind : std::uint8_t { video, text, audio, keyframe };

  /// A rank's tokens of a clip are consecutive.
  static Range rows_within(const Ranges& held, Range part) {
    if (held.empty()) return {};
    const auto inside = [&](Index token) { return std::clamp(token, part.start, part.stop); };
    return Range{inside(held.front().start), inside(held.back().stop)}.shifted(-part.start);
  }

  Mesh<Comm> mesh_;
  H3Clip clip_;
  TokenShare tokens_;
};

}  // namespace tpkit::detail
