// Results as people and programs read them.
#pragma once

#include <string>
#include <vector>

#include "client/loadgen/results.h"

namespace qmm::loadgen {

inline constexpr char kInterruptedText[] = "The run was interrupted before its end";

std::string TimeText(double micros);
// A dash if there are no times.
std::string PercentileText(const Histogram& times, double percent);
std::string NumberText(double value);
std::string LoadText(Load load);

// A point's row in the summary table, and the table's heading.
std::vector<std::string> SummaryHeading();
std::vector<std::string> SummaryRow(const Point& point);

// A line for each warning, kind of error and wrong answer.
std::vector<std::string> Remarks(const Point& point);
std::string SearchText(const Results& results);

// For a terminal.
std::string IntroductionText(const Results& results);
std::string ScopeText(const Mix& mix);  // how much of its model each preset covers
std::string PointText(const Results& results, const Point& point);
std::string SummaryText(const Results& results);

std::string JsonReport(const Results& results);
std::string CsvReport(const Results& results);
std::string HtmlReport(const Results& results);

}  // namespace qmm::loadgen
