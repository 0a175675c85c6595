#pragma once

#include <halfwatch/aoti.h>
#include <halfwatch/capture.h>
#include <halfwatch/monitor.h>
#include <halfwatch/remedy.h>
#include <halfwatch/repair.h>
#include <halfwatch/report.h>
#include <halfwatch/stats.h>
#include <halfwatch/watch.h>
