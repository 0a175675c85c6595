#pragma once

/// Runs the job on a thread that this library's constructor started, before main.
__attribute__((visibility("default"))) void run_on_pool(void (*job)());
