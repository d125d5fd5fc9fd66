// Makes the report's page: the files in page/, with the run's figures as JSON inside. The script
// there draws them, and puts what users have written into the page only as text.

#ifndef STAYLINE_CLI_REPORT_PAGE_H_
#define STAYLINE_CLI_REPORT_PAGE_H_

#include <string>
#include <vector>

#include "cli/report/analysis.h"
#include "cli/report/history.h"

namespace stayline::cli::report {

// Its size is bounded, however long the run. Totals always count everything, and the page says what
// it leaves out of its lists. `logs` and `notes` must be valid UTF-8.
std::string MakePage(const History& history, const Analysis& analysis,
                     const std::vector<std::string>& logs, const std::vector<std::string>& notes);

}  // namespace stayline::cli::report

#endif  // STAYLINE_CLI_REPORT_PAGE_H_
