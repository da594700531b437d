#include "cli/tool.hpp"

int main(int argc, char** argv) { return cofab::cli::run_tool(argc, argv); }
