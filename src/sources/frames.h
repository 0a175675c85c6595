#pragma once

// Entering and leaving frames, which switches the hook on and off.

#include "naming/frame.h"

namespace halfwatch::detail {

std::shared_ptr<Frame> enter_listener(const std::shared_ptr<Listener>& listener,
                                      std::source_location where = {});
/// Asks nothing of the host language, and is never left.
void enter_for_good(const std::shared_ptr<Listener>& listener);
/// The name is joined to the enclosing one.
std::shared_ptr<Frame> enter_scope(std::string_view name, std::source_location where);

std::shared_ptr<Frame> enter_compiled(Compiled kernel);

/// Frames that end out of order, or on another thread, stay on their own thread until it next gets
/// here: at its next op, or the next frame that it enters or leaves.
void drop_ended_frames();

}  // namespace halfwatch::detail
